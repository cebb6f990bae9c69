"""The backend's passes, and where they stand among the core's."""

from __future__ import annotations

from tilebridge.backends.hip.bulk_copy import place_direct_loads, schedule_loads
from tilebridge.backends.hip.occupancy import choose_occupancy
from tilebridge.backends.hip.operands import lay_out_operands, operands_to_registers
from tilebridge.backends.hip.shuffles import split_waves
from tilebridge.core.passes.interface import Pass, Phase


def passes() -> tuple[Pass, ...]:
    return (
        Pass("split_waves", Phase.TILE, split_waves, after=("canonicalise",), before=("check_convergence",)),
        Pass(
            "operands_to_registers",
            Phase.SCHEDULE,
            operands_to_registers,
            after=("stage_loads",),
            before=("choose_gemms",),
        ),
        Pass("lay_out_operands", Phase.SCHEDULE, lay_out_operands, after=("choose_gemms",), before=("schedule_loads",)),
        Pass("schedule_loads", Phase.SCHEDULE, schedule_loads, before=("form_rings",)),
        Pass("choose_occupancy", Phase.SCHEDULE, choose_occupancy, after=("allocate_shared",), before=("lower_tiles",)),
        Pass("place_direct_loads", Phase.THREAD, place_direct_loads),
    )
