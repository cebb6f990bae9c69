"""Calls of functions that the user wrote in the target's own C++.

A call is given copies of its threads' local arrays, as 32-bit words, and those that it may write are copied back.
The device's compiler inlines it all, and the compiler needs to know nothing of what the function does.
"""

from __future__ import annotations

import itertools
import re
import zlib
from collections.abc import Callable
from typing import Any

from tilebridge.core import ir
from tilebridge.core.cfamily.terms import TYPE_NAMES
from tilebridge.core.ir.dtypes import uint32
from tilebridge.core.ir.foreign import Foreign
from tilebridge.frontends.tile import dtypes, intrinsics, scalars, values, votes
from tilebridge.frontends.tile.buffers import Element
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.positions import invalid, unsupported
from tilebridge.frontends.tile.values import Value
from tilebridge.frontends.tile.vectors import regrouped

_MOST_WORDS = 256
_OPAQUE = {"float16": "half", "bfloat16": "__nv_bfloat16", "float8_e4m3fn": "fp8_e4_t", "float8_e5m2": "fp8_e5_t"}
"""With no vendor header, these types can be moved and reinterpreted, but arithmetic on them does not compile."""
_PRELUDE = (
    "typedef unsigned int uint;\ntypedef signed char int8_t;\ntypedef unsigned char uint8_t;\n"
    "typedef short int16_t;\ntypedef unsigned short uint16_t;\ntypedef int int32_t;\ntypedef unsigned int uint32_t;\n"
    "struct half { u16 bits; };\nstruct __nv_bfloat16 { u16 bits; };\n"
    "struct fp8_e4_t { u8 bits; };\nstruct fp8_e5_t { u8 bits; };\n"
    "#define TL_DEVICE __forceinline__ __device__"
)


def _half_towards_zero(x: Any) -> Value:
    nearest = dtypes.dtype("float16")(x)
    overshoots = dtypes.dtype("uint16")(abs(nearest) > abs(x))
    return scalars.reinterpret(scalars.reinterpret(nearest, "uint16") - overshoots, "float16")


# CUDA's own functions that the language has too, so that they run on every target.
_BUILT_IN: dict[str, Callable[..., object]] = {
    "__match_any_sync": lambda mask, value: votes.match_any_sync(value, mask),
    "__ballot_sync": lambda mask, value: votes.ballot_sync(value, mask),
    "__float2half_rz": _half_towards_zero,
    "__popc": scalars.popcount,
    "__clz": scalars.clz,
    "__ffs": intrinsics.find_first_set,
}


def import_source(source: str | None = None) -> None:
    """Makes the functions of this text available to the kernel's later calls of `T.call_extern`."""
    sources = current().kernel("T.import_source").sources
    if source and source not in sources:
        sources.append(source)


def _type_name(dtype: dtypes.dtype) -> str:
    if dtype.code:
        raise unsupported(f"T.call_extern cannot pass {dtype}", "Pass its bytes as uint8.")
    return _OPAQUE.get(dtype) or TYPE_NAMES[dtype.stored]


class _Wrapper:
    """The function that stands between the kernel's words and the user's pointers and scalars."""

    def __init__(self) -> None:
        self.operands: list[ir.Expr] = []
        self.results: list[ir.Var] = []
        self.before: list[str] = []
        self.after: list[str] = []

    def array(self, items: list[Value]) -> tuple[str, int]:
        """Gives the name of a copy of the values, and its number of words."""
        name, kind = f"copy{len(self.before)}", items[0].dtype
        words = regrouped([*items, *[kind(0)] * (-len(items) % max(32 // kind.bits, 1))], dtypes.dtype("uint32"))
        listed = ", ".join(f"in{len(self.operands) + position}" for position in range(len(words)))
        self.before.append(f"__attribute__((aligned(16))) u32 {name}[] = {{{listed}}};")
        self.operands += [word.expr for word in words]
        return name, len(words)

    def read_back(self, name: str, count: int) -> list[Value]:
        words = [ir.Var("word", uint32) for _ in range(count)]
        self.after += [f"out{len(self.results) + position} = {name}[{position}];" for position in range(count)]
        self.results += words
        return list(map(Value, words))

    def scalar(self, value: object) -> str:
        item = values.as_value(value)
        name, _ = self.array([item.dtype(item)])
        return f"*({_type_name(item.dtype)}*){name}"

    def definition(self, call: str) -> tuple[str, str]:
        """Its name and its text."""
        parameters = [
            *(f"u32& out{n}" for n in range(len(self.results))),
            *(f"u32 in{n}" for n in range(len(self.operands))),
        ]
        rest = f"({', '.join(parameters)}) {{\n  " + "\n  ".join([*self.before, call, *self.after]) + "\n}"
        name = f"tb_extern_{zlib.crc32(rest.encode()):08x}"
        return name, f"static inline __device__ void {name}{rest}"


def _elements(pointer: intrinsics.Address) -> list[Element]:
    buffer = pointer.tile.buffer
    if buffer.space is not ir.Space.LOCAL or buffer.size * buffer.dtype.bytes > 4 * _MOST_WORDS:
        hint = f"Copy the elements to an array from T.alloc_local, of at most {4 * _MOST_WORDS} bytes."
        raise unsupported(
            f"T.call_extern cannot take a pointer to {pointer.tile!r} in {buffer.space.value} memory", hint
        )
    places = itertools.product(*(map(ir.const, range(extent)) for extent in buffer.extents))
    return [Element(pointer.tile, place) for place in places]


def call_extern(*arguments: Any, dtype: Any = None) -> Any:
    """Each thread calls a device function on scalars, and on `T.access_ptr`s to local arrays.

    The result's dtype comes first, or as the keyword `dtype`; "handle" and "void" mean none. A call that writes through
    a pointer gives no result.
    """
    launch = current().kernel("T.call_extern")
    dtype, func_name, *args = arguments if dtype is None else (dtype, *arguments)
    if func_name in _BUILT_IN and not launch.sources:
        return dtypes.dtype(dtype)(_BUILT_IN[func_name](*args))
    if not re.fullmatch(r"[A-Za-z_][\w:]*(<[\w:, ]*>)?", func_name, re.ASCII):
        raise invalid(f"{func_name!r} is not the name of a function", "Put other code in T.import_source.")
    wrapper, texts, written = _Wrapper(), [], []
    for arg in args:
        if not isinstance(arg, intrinsics.Address):
            texts.append(wrapper.scalar(arg))
            continue
        elements = _elements(arg)
        name, count = wrapper.array(list(elements))
        offset = sum(
            (index * stride for index, stride in zip(arg.origin, arg.tile.buffer.strides, strict=True)), ir.ZERO
        )
        texts.append(f"({_type_name(arg.dtype)}*){name} + {wrapper.scalar(values.index(offset))}")
        written += [(elements, wrapper.read_back(name, count))] if arg.writes else []
    call, kind = f"{func_name}({', '.join(texts)});", None if dtype in ("handle", "void", "") else dtypes.dtype(dtype)
    if kind and any(isinstance(arg, intrinsics.Address) and arg.writes for arg in args):
        kind = None  # TileLang's programs give the dtype of the array that a function of no result fills.
    if kind:
        name, count = wrapper.array([kind(0)])
        call, result = f"*({_type_name(kind)}*){name} = {call}", wrapper.read_back(name, count)
    symbol, definition = wrapper.definition(call)
    sources = (_PRELUDE, *(f"{source}\n" for source in launch.sources), definition)
    current().emit(Foreign(tuple(wrapper.results), symbol, (), tuple(wrapper.operands), False, sources))
    for elements, words in written:
        for element, value in zip(elements, regrouped(words, elements[0].tile.dtype), strict=False):
            element.tile.write(element.indices, value)
    return regrouped(result, kind)[0] if kind else None
