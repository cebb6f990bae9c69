"""The names that a plugin builds with. `hooks.INTERFACE` covers them, and those that `ir` and `cfamily` export."""

from tilebridge.core import cfamily, ir
from tilebridge.core.addressing import in_bounds
from tilebridge.core.copy_engines import BulkEngine, BulkPlan, BulkQueue, LaneEngine, Sending, Signals, WaveEngine
from tilebridge.core.errors import InternalError, ProgramError, ResourceError, Span, TargetError, UnsupportedError
from tilebridge.core.ir import dtypes, walk
from tilebridge.core.ir.program import LARGEST_SIZE
from tilebridge.core.layout import Layout, SharedLayout
from tilebridge.core.matrix_units import GemmPlan, MatrixUnit, Queue
from tilebridge.core.multiply_add import Atom, AtomPlan
from tilebridge.core.options import Options
from tilebridge.core.passes.context import Context
from tilebridge.core.passes.interface import Pass, Phase
from tilebridge.core.target import AtomicRule, ShuffleRule, Target
from tilebridge.plugins.devices import (
    HOST,
    POINTER,
    Allocation,
    Binary,
    Device,
    Entry,
    Function,
    Launch,
    Launcher,
    Memory,
    Place,
    Timer,
)
from tilebridge.plugins.hooks import hookimpl
from tilebridge.plugins.simulation import AssertionFailed, Model, Threads

__all__ = [
    "HOST",
    "LARGEST_SIZE",
    "POINTER",
    "Allocation",
    "AssertionFailed",
    "Atom",
    "AtomPlan",
    "AtomicRule",
    "Binary",
    "BulkEngine",
    "BulkPlan",
    "BulkQueue",
    "Context",
    "Device",
    "Entry",
    "Function",
    "GemmPlan",
    "InternalError",
    "LaneEngine",
    "Launch",
    "Launcher",
    "Layout",
    "MatrixUnit",
    "Memory",
    "Model",
    "Options",
    "Pass",
    "Phase",
    "Place",
    "ProgramError",
    "Queue",
    "ResourceError",
    "Sending",
    "SharedLayout",
    "ShuffleRule",
    "Signals",
    "Span",
    "Target",
    "TargetError",
    "Threads",
    "Timer",
    "UnsupportedError",
    "WaveEngine",
    "cfamily",
    "dtypes",
    "hookimpl",
    "in_bounds",
    "ir",
    "walk",
]
