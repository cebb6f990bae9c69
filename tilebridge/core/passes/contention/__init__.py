"""Passes that send fewer atomics to global memory. `destinations` says which atomics they may touch."""

from tilebridge.core.passes.contention.combine import combine_lanes
from tilebridge.core.passes.contention.fold import fold
from tilebridge.core.passes.contention.gather import gather
from tilebridge.core.passes.contention.reserve import reserve
from tilebridge.core.passes.contention.skip import skip_losers
from tilebridge.core.passes.interface import Pass, Phase

_LEGALISERS = ("legalise_atomics", "legalise_shuffles")

PASSES = (
    Pass("fold_atomics", Phase.TILE, fold, after=("canonicalise",)),
    Pass("reserve_ranges", Phase.TILE, reserve, after=("fold_atomics",)),
    Pass("gather_atomics", Phase.TILE, gather, after=("reserve_ranges",)),
    Pass("combine_lanes", Phase.THREAD, combine_lanes, after=("lower_tiles",), before=_LEGALISERS),
    Pass("skip_losers", Phase.THREAD, skip_losers, after=("combine_lanes",), before=_LEGALISERS),
)
