"""The value of a load-free expression, for NumPy values of its variables."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from tilebridge.core.errors import InternalError
from tilebridge.core.ir.expr import Apply, Const, Expr, Sum, Var
from tilebridge.core.ir.ops import Array, compute
from tilebridge.core.ir.walk import nodes


def evaluate(value: Expr, variables: Mapping[Var, ArrayLike]) -> Array:
    known: dict[Expr, Array] = {}
    with np.errstate(all="ignore"):
        for node in nodes([value]):
            args = [known[arg] for arg in node.args]
            if isinstance(node, Const | Var):
                known[node] = np.asarray(node.value if isinstance(node, Const) else variables[node], node.dtype.numpy)
            elif isinstance(node, Sum):
                known[node] = np.asarray(sum(map(np.multiply, args, node.factors), np.int64(node.constant)))
            elif isinstance(node, Apply):
                known[node] = compute(node.op, args, node.args[-1].dtype, node.dtype)
            else:
                raise InternalError(f"{node!r} has no value outside a running kernel")
    return known[value]
