"""Kernels as PyTorch custom operators, which is also how `torch.compile` sees a call.

Dynamo traces Python, so a call asks `is_traced()` first and then takes a path that it can follow: every step that
compiles or registers something is a `constant` function of strings, which Dynamo runs once and does not look into.
Nothing here imports PyTorch, or Dynamo, which takes seconds. The two marks are what Dynamo's own decorators set.
"""

from __future__ import annotations

import enum
import itertools
import operator
import re
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

from tilebridge.core import forks
from tilebridge.core.ir.dtypes import boolean
from tilebridge.plugins.devices import HOST
from tilebridge.plugins.templates import TensorType
from tilebridge.runtime import destinations
from tilebridge.runtime.arrays import View, dtype_name, stored_dtype, torch_device, torch_dtype

if TYPE_CHECKING:
    from tilebridge.runtime.kernel import Kernel
    from tilebridge.runtime.signature import Parameter

F = TypeVar("F", bound=Callable[..., Any])

_serials = itertools.count()
_owners: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_made = SimpleNamespace()
"""The kernels that traced factories gave, by handle. Dynamo would take a dictionary's content as it first saw it."""
_operators: dict[str, Any] = {}
_lock = forks.lock()


def is_traced() -> bool:
    return False


vars(is_traced)["_torchdynamo_inline"] = lambda: True


def constant(function: F) -> F:
    """Has `torch.compile` call the function once, while it traces."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def handle(owner: object) -> str:
    """A name by which constant functions find a kernel or a `jit` function."""
    name = f"h{next(_serials)}"
    _owners[name] = owner
    return name


def is_fake(value: object) -> bool:
    """Whether this is one of the tensors without memory that `torch.export` passes."""
    return type(value).__name__ in ("FakeTensor", "FunctionalTensor")


def _schema_type(param: Parameter) -> str:
    if param.extents:
        return f"Tensor(m{param.slot}!)" if param.written else "Tensor?" if param.optional else "Tensor"
    return "float" if param.dtype.is_float else "bool" if param.dtype is boolean else "SymInt"


def operator_of(kernel: Kernel, name: str | None = None) -> Any:
    """The name of the default one follows the kernel's content, since Inductor keys its own cache by names."""
    import torch

    signature = kernel.signature
    name = name or f"tilebridge::{_default_name(kernel)}"
    arguments = ", ".join(f"{_schema_type(param)} a{param.slot}" for param in signature.inputs)
    results = "Tensor" if len(signature.outputs) == 1 else f"({', '.join(['Tensor'] * len(signature.outputs))})"

    def result(outputs: Any) -> Any:
        return tuple(outputs) if isinstance(outputs, list) else outputs

    with _lock:
        if name not in _operators or not name.startswith("tilebridge::"):
            _operators[name] = torch.library.custom_op(
                name,
                lambda *inputs: result(kernel(*inputs)),
                mutates_args=[f"a{param.slot}" for param in signature.inputs if param.written],
                schema=f"({arguments}) -> {results}",
            )
            _operators[name].register_fake(lambda *inputs: result(_fake_outputs(kernel, inputs)))
        return _operators[name]


def _default_name(kernel: Kernel) -> str:
    return f"k_{re.sub('[^a-zA-Z0-9]+', '_', kernel.signature.name)}_{kernel.digest[:16]}"


def _fake_outputs(kernel: Kernel, inputs: Sequence[Any]) -> Any:
    """Checks the inputs as a call does. Their extents may be symbols."""
    torch, signature = sys.modules["torch"], kernel.signature
    pairs = list(zip(signature.inputs, inputs, strict=True))
    views = {
        p.slot: View(t, 0, dtype_name(t), tuple(t.shape), t.stride(), HOST)
        for p, t in pairs
        if p.extents and t is not None
    }
    slots = signature.match(views, {param.slot: value for param, value in pairs if not param.extents})
    where = next((value.device for param, value in pairs if param.slot in views), None)
    where = where or torch_device(destinations.select(kernel.target, None)[1].place)
    outputs = [
        torch.empty_strided(*param.layout(slots), dtype=torch_dtype(param.array_dtype), device=where)
        for param in signature.outputs
    ]
    return outputs if len(outputs) > 1 else next(iter(outputs), None)


@constant
def _register(owner: str) -> str:
    operator_of(_owners[owner])
    return _default_name(_owners[owner])


def call_kernel(kernel: Kernel, positional: Sequence[object], named: Mapping[str, object]) -> Any:
    """A traced call. As in a plain one, autograd does not see it."""
    import torch

    inputs = kernel.signature.arrange(positional, named) if named else positional
    with torch.no_grad():
        outputs = getattr(torch.ops.tilebridge, _register(kernel.handle))(*inputs)
    return list(outputs) if isinstance(outputs, tuple | list) else outputs


def _fixed(value: Any) -> Any:
    """An argument as constants. Asking for a symbolic number's value makes Dynamo guard on it."""
    import torch

    if isinstance(value, torch.Tensor):
        return _TENSOR, str(value.dtype), _fixed(tuple(value.shape)), _fixed(value.stride())
    if isinstance(value, tuple | list):
        items = [_fixed(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, str) and type(value) is not str and not isinstance(value, enum.Enum):
        return _DTYPE, type(value), value.name  # type: ignore[attr-defined]
    if isinstance(value, bool):
        return bool(value)
    if isinstance(value, int):
        return operator.index(value)
    return torch.fx.experimental.symbolic_shapes.guard_scalar(value) if isinstance(value, float) else value


_TENSOR, _DTYPE = "tilebridge tensor", "tilebridge dtype"


def _thawed(value: Any) -> Any:
    if isinstance(value, tuple) and value[:1] == (_TENSOR,):
        dtype = stored_dtype(value[1].removeprefix("torch."))
        return dtype and TensorType(dtype, value[2], value[3])
    if isinstance(value, tuple) and value[:1] == (_DTYPE,):
        return value[1](value[2])
    return value


@constant
def _compile(owner: str, names: tuple[str, ...], *values: Any) -> str:
    given = list(map(_thawed, values))
    split = len(given) - len(names)
    kernel = _owners[owner].compile(*given[:split], **dict(zip(names, given[split:], strict=True)))
    setattr(_made, kernel.handle, kernel)
    return str(kernel.handle)


@constant
def _parameters(owner: str) -> tuple[str, ...]:
    return tuple(_owners[owner].signature.parameters)


@constant
def _scalars(owner: str) -> tuple[str, ...] | None:
    template = _owners[owner].template
    return None if template is None else tuple(template.scalars)


@constant
def _inputs(owner: str) -> tuple[str, ...]:
    return tuple(param.name for param in _owners[owner].signature.inputs)


@constant
def _default(owner: str, name: str) -> Any:
    return _owners[owner].signature.parameters[name].default


def call_function(owner: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A traced call of a `jit` function. It specialises on the constants, and on the shapes of tensors."""
    scalars = _scalars(owner)
    if scalars is None:
        return getattr(_made, _compile(owner, tuple(kwargs), *_fixed([*args, *kwargs.values()])))
    given = {**dict(zip(_parameters(owner), args, strict=False)), **kwargs}
    names = tuple([name for name in given if name not in scalars])
    kernel = getattr(_made, _compile(owner, names, *_fixed([given[name] for name in names])))
    inputs = [given[name] if name in given else _default(owner, name) for name in _inputs(kernel.handle)]
    return call_kernel(kernel, inputs, {})
