"""Atomics. The operands choose the form: one element, a few consecutive ones, or a whole tile.

In the element and vector forms each thread that reaches the call acts. The tile form acts once for each element.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilebridge.core import ir
from tilebridge.core.ir import AtomicOp, Order, Space
from tilebridge.core.ir.dtypes import boolean
from tilebridge.frontends.tile import values
from tilebridge.frontends.tile.allocation import allocate
from tilebridge.frontends.tile.buffers import Box, Element, Indices, Tile, Variable, as_box, snapshot
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.copies import box_from, common_extents, is_shared_work, pair
from tilebridge.frontends.tile.loops import for_each
from tilebridge.frontends.tile.positions import invalid, unsupported
from tilebridge.frontends.tile.values import Value

_LEGAL_ORDERS = {
    AtomicOp.LOAD: (Order.RELAXED, Order.CONSUME, Order.ACQUIRE, Order.SEQ_CST),
    AtomicOp.STORE: (Order.RELAXED, Order.RELEASE, Order.SEQ_CST),
}


@dataclass(frozen=True)
class _Request:
    op: AtomicOp
    order: Order
    scope: ir.Scope
    returns: bool
    mask: object
    bulk: bool = False

    @property
    def name(self) -> str:
        return f"T.atomic_{self.op.value}"


def _request(op: AtomicOp, memory_order: str | None, scope: str, returns: bool, mask: object) -> _Request:
    orders = {order.value: order for order in _LEGAL_ORDERS.get(op, tuple(Order))}
    if (order := orders.get("relaxed" if memory_order is None else memory_order)) is None:
        message = f"T.atomic_{op.value} cannot use memory_order={memory_order!r}"
        raise invalid(message, f"It takes {', '.join(orders)}. A release store pairs with an acquire load.")
    scopes = {item.value: item for item in ir.Scope}
    if scope not in scopes:
        raise invalid(f"T.atomic_{op.value} cannot use scope={scope!r}", f"It takes {', '.join(scopes)}.")
    current().kernel(f"T.atomic_{op.value}")
    return _Request(op, order, scopes[scope], returns, snapshot(mask))


def _check(request: _Request, tile: Tile) -> None:
    buffer = tile.buffer
    if buffer.space not in (Space.GLOBAL, Space.SHARED):
        hint = "Atomics act on tensors and shared buffers. Elsewhere, use plain assignment or a reduction."
        raise invalid(f"{request.name} cannot act on {tile.name}, a {buffer.space.value} buffer", hint)
    if tile.dtype.code:
        raise unsupported(f"{request.name} on {tile.dtype} is not supported", "Use a buffer of a wider dtype.")
    on_bits = request.op in (AtomicOp.AND, AtomicOp.OR, AtomicOp.XOR)
    if (on_bits and buffer.dtype.is_float) or (request.op is AtomicOp.ADD and buffer.dtype is boolean):
        message = f"{request.name} has no meaning for {tile.name} of {tile.dtype}"
        raise invalid(message, "Use an integer buffer, or T.view this one as integers.")


def _act(request: _Request, tile: Tile, indices: Indices, operands: Sequence[object], width: int) -> list[Value]:
    """One operation on `width` consecutive elements. For compare-and-swap the first operand is the expected value."""
    _check(request, tile)
    builder, dtype = current(), tile.buffer.dtype
    if width > 1 and tile in tile.touch().placements:
        last, items = values.index(indices[-1]), [snapshot(item) for item in operands]
        places = [Element(tile, (*indices[:-1], (last + lane).expr)) for lane in range(width)]
        return [old for n, at in enumerate(places) for old in _act(request, tile, at.indices, items[n : n + 1], 1)]
    buffer, indices, inside = tile.locate(indices)
    converted = [values.convert(operand, dtype) for operand in operands]
    expected = converted.pop(0) if request.op is AtomicOp.CAS else None
    results = tuple(ir.Var(builder.take_name("old"), dtype) for _ in range(width if request.returns else 0))
    mask = values.condition(request.mask) & inside
    order, scope = request.order, request.scope
    builder.emit(
        ir.Atomic(request.op, buffer, indices, tuple(converted), results, order, scope, expected, mask, request.bulk)
    )
    return list(map(Value, results))


def _broadcast(request: _Request, dest: Box, source: Box) -> Callable[[Sequence[ir.Expr]], Element]:
    """The source's element for each position in the destination, by NumPy's rule."""
    spare = len(source.extents) - len(dest.extents)
    extents = (ir.ONE,) * -spare + source.extents[max(spare, 0) :]
    pairs = list(zip(extents, dest.extents, strict=True))
    if any(e is not ir.ONE for e in source.extents[: max(spare, 0)]) or any(e not in (ir.ONE, d) for e, d in pairs):
        hint = "Give it the destination's shape, or one that broadcasts to that."
        raise invalid(f"{request.name} cannot apply {source!r} to {dest!r}", hint)
    kept = [extent is not ir.ONE for extent, size in pairs if size is not ir.ONE]
    return lambda position: source.at([item for item, keep in zip(position, kept, strict=True) if keep])


def _act_on_tile(request: _Request, dest: Box, operands: Sequence[object]) -> Tile | None:
    extents, shape = dest.squeezed, dest.shape
    readers: list[Callable[[Sequence[ir.Expr]], object]] = []
    boxes = [dest]
    for operand in operands:
        if not isinstance(operand, Box | Tile | Element) or isinstance(operand, Variable):
            readers.append(functools.partial(lambda value, _: value, snapshot(values.scalar(operand))))
            continue
        boxes.append(source := pair(operand, dest, request.name)[0])
        if (common := common_extents(dest, source)) is None:
            readers.append(_broadcast(request, dest, source))
        else:
            extents, shape = tuple(map(ir.minimum, extents, common)), source.shape
            readers.append(source.at)
    shared, old = is_shared_work(*boxes), None
    if request.returns:
        old = allocate(current().take_name("old"), Space.FRAGMENT if shared else Space.LOCAL, shape, dest.dtype)

    def visit(position: Sequence[ir.Expr]) -> None:
        results = _act(request, dest.tile, dest.element(position), [read(position) for read in readers], 1)
        if old is not None:
            old.write(old.whole.element(position), results[0])

    for_each(extents, visit, shared)
    return old


def _apply(request: _Request, dst: object, *operands: object) -> Any:
    tiles = [as_box(item, request.name) for item in operands if isinstance(item, Box | Tile)]
    if isinstance(dst, Tile) and dst.buffer.size == 1 and not tiles:
        dst = Element(dst, dst.whole.origin)
    if not isinstance(dst, Element):
        return _act_on_tile(request, as_box(dst, request.name), operands)
    if tiles:
        return _act_on_tile(request, box_from(dst, tiles[0]), operands)
    if len(operands) == 1 and isinstance(lanes := operands[0], tuple | list) and lanes:
        return tuple(_act(request, dst.tile, dst.indices, lanes, len(lanes))) or None
    return next(iter(_act(request, dst.tile, dst.indices, operands, 1)), None)


def _update(op: AtomicOp) -> Callable[..., Any]:
    def update(
        dst: object,
        value: object,
        memory_order: str | None = None,
        return_prev: bool = False,
        use_tma: bool = False,
        annotations: object = None,
        *,
        scope: str = "device",
        mask: object = True,
    ) -> Any:
        request = _request(op, memory_order, scope, return_prev, mask)
        return _apply(dataclasses.replace(request, bulk=bool(use_tma)), dst, value)

    update.__qualname__ = f"T.atomic_{op.value}"
    return update


def _lanes(operand: object, width: int) -> Box:
    """`width` consecutive elements of the last axis."""
    what = f"T.atomic_addx{width}"
    box = as_box(operand, what)
    run = (ir.ONE,) * (len(box.extents) - 1) + (ir.const(width),)
    if not isinstance(operand, Element) and box.extents != run:
        raise invalid(
            f"{what} needs {width} consecutive elements, not {box!r}", "Pass the first of them, as in `A[i]`."
        )
    return Box(box.tile, box.origin, run)


def _vector_add(width: int) -> Callable[..., Any]:
    def add(
        dst: object, value: object, return_prev: bool = False, *, memory_order: str | None = None, scope: str = "device"
    ) -> Any:
        request, dest = _request(AtomicOp.ADD, memory_order, scope, return_prev, True), _lanes(dst, width)
        if isinstance(value, Box | Tile | Element):
            source = _lanes(value, width)
            value = [source.at([ir.const(lane)]) for lane in range(width)]
        if not isinstance(value, tuple | list) or len(value) != width:
            raise invalid(f"T.atomic_addx{width} cannot add `{value!r}`", f"Pass a start point, or {width} values.")
        return _apply(request, Element(dest.tile, dest.origin), value)

    add.__qualname__ = f"T.atomic_addx{width}"
    return add


atomic_add = _update(AtomicOp.ADD)
atomic_max = _update(AtomicOp.MAX)
atomic_min = _update(AtomicOp.MIN)
atomic_and = _update(AtomicOp.AND)
atomic_or = _update(AtomicOp.OR)
atomic_xor = _update(AtomicOp.XOR)
atomic_addx2 = _vector_add(2)
atomic_addx4 = _vector_add(4)


def atomic_exchange(
    dst: object, value: object, memory_order: str | None = None, *, scope: str = "device", mask: object = True
) -> Any:
    return _apply(_request(AtomicOp.EXCHANGE, memory_order, scope, True, mask), dst, value)


def atomic_cas(
    dst: object,
    expected: object,
    desired: object,
    memory_order: str | None = None,
    *,
    scope: str = "device",
    mask: object = True,
) -> Any:
    """Stores `desired` if the element has the bits of `expected`. Gives the old value."""
    return _apply(_request(AtomicOp.CAS, memory_order, scope, True, mask), dst, expected, desired)


def atomic_load(
    src: object, memory_order: str | None = "seq_cst", *, scope: str = "device", mask: object = True, width: int = 1
) -> Any:
    request = _request(AtomicOp.LOAD, memory_order, scope, True, mask)
    if width > 1 and isinstance(src, Element):
        return tuple(_act(request, src.tile, src.indices, (), width))
    return _apply(request, src)


def atomic_store(
    dst: object, src: object, memory_order: str | None = "seq_cst", *, scope: str = "device", mask: object = True
) -> None:
    _apply(_request(AtomicOp.STORE, memory_order, scope, False, mask), dst, src)
