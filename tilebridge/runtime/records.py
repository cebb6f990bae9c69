"""Frozen dataclasses as JSON. Only the classes marked `stored` can come back, so decoding runs no foreign code.

>>> from tilebridge.core.ir import Guards
>>> decode(encode([Guards(misaligned=frozenset({2}))]))
(Guards(sizes=(), misaligned=frozenset({2}), overlapping=False),)
"""

from __future__ import annotations

import dataclasses
import json
from typing import Any, TypeVar

from tilebridge.core.errors import Span
from tilebridge.core.ir import DType, Guards, Note, SizeFacts
from tilebridge.core.ir.dtypes import DTYPES
from tilebridge.plugins.devices import Binary, Entry, Function

C = TypeVar("C", bound=type)

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Binary, Entry, Function, Guards, Note, SizeFacts, Span)}
_KINDS |= {"DType": lambda name: DTYPES[name], "set": lambda items: frozenset(items), "bytes": bytes}


def stored(kind: C) -> C:
    _KINDS[kind.__name__] = kind
    return kind


def encode(value: object) -> str:
    """Lists come back as tuples, and bytes come back empty."""
    return json.dumps(value, default=_plain)


def decode(text: str | bytes) -> Any:
    return _frozen(json.loads(text, object_hook=_record))


def _plain(value: Any) -> object:
    if isinstance(value, bytes):
        return {"record": "bytes"}
    if isinstance(value, frozenset):
        return {"record": "set", "items": sorted(value)}
    if isinstance(value, DType):
        return {"record": "DType", "name": value.name}
    return {"record": type(value).__name__} | {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _record(fields: dict[str, Any]) -> object:
    return _KINDS[fields.pop("record")](**{name: _frozen(value) for name, value in fields.items()})
