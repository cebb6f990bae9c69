"""`tilelang.language`, for programs that are run unedited: ours, with TileLang's meaning where the two differ."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tilebridge import language
from tilebridge.core.ir import Space, walk
from tilebridge.frontends.tile.buffers import Box, Tile, as_box
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.loops import for_each
from tilebridge.frontends.tile.positions import invalid
from tilebridge.frontends.tile.values import Value


def _once_on_a_whole_buffer(update: Callable[..., Any]) -> Callable[..., Any]:
    """A buffer of one element that is passed with no index is a tile, which the block updates once."""

    @functools.wraps(update)
    def atomic(
        dst: Any, value: object, memory_order: str | None = None, return_prev: bool = False, *more: Any, **rest: Any
    ) -> Any:
        launch = current().kernel(update.__qualname__)
        if not isinstance(dst, Tile) or dst.buffer.size != 1 or return_prev or current().in_parallel:
            return update(dst, value, memory_order, return_prev, *more, **rest)
        if isinstance(value, Value):
            is_own = any(load.buffer.space is Space.LOCAL for load in walk.loads([value.expr]))
            if is_own or not value.expr.free <= set(launch.blocks):
                message = f"{update.__qualname__} acts once on {dst.name}, but each thread may have another value"
                raise invalid(message, f"Write `{dst.name}[0]`, under a test of the thread's id if only one is to act.")
        elif isinstance(value, Box | Tile):
            if (box := as_box(value, update.__qualname__)).squeezed:
                return update(dst, value, memory_order, **rest)
            value = box.at(())
        for_each((), lambda _: update(dst.whole.at(()), value, memory_order, **rest), shared=True)
        return None

    return atomic


atomic_add, atomic_max, atomic_min = map(
    _once_on_a_whole_buffer, (language.atomic_add, language.atomic_max, language.atomic_min)
)
gemm = wgmma_gemm = functools.partial(language.gemm, tf32=True)
__path__ = language.__path__
__all__ = [name for name in vars(language) if not name.startswith("_")]


def __getattr__(name: str) -> Any:
    return getattr(language, name)
