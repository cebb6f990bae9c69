"""TileLang's `pass_configs` and `compile_flags`, as our `Options`."""

from __future__ import annotations

import dataclasses
import difflib
import enum
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tilebridge.core.errors import UnsupportedError
from tilebridge.core.ir import Program
from tilebridge.core.options import Options


class PassConfigKey(enum.StrEnum):
    # These have an effect.
    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"
    APPROXIMATE = "tilebridge.approximate"

    # These ask for something that is not built, and are refused when set.
    TIR_ADD_LOWER_PASS = "tirx.add_lower_pass"
    CUDA_KERNELS_OUTPUT_DIR = "cuda.kernels_output_dir"
    TL_ENABLE_DUMP_IR = "tl.enable_dump_ir"
    TL_DUMP_IR_DIR = "tl.dump_ir_path"

    # These tune or silence passes that we do not have. No valid kernel's result depends on them.
    ARITH_Z3_RLIMIT = "arith.z3_rlimit"
    TIR_DISABLE_CSE = "tirx.disable_cse_tir"
    TIR_DISABLE_STORAGE_REWRITE = "tirx.disable_storage_rewrite"
    TIR_DISABLE_VECTORIZE = "tirx.disable_vectorize"
    TIR_ENABLE_DEBUG = "tirx.enable_debug"
    TIR_ENABLE_EQUIV_TERMS_IN_CSE = "tir.enable_equiv_terms_in_cse_tir"
    TIR_MERGE_STATIC_SMEM = "tirx.merge_static_smem"
    TIR_NOALIAS = "tirx.noalias"
    TIR_SIMPLIFY = "tirx.Simplify"
    TIR_USE_ASYNC_COPY = "tirx.use_async_copy"
    TL_AST_PRINT_ENABLE = "tl.ast_print_enable"
    TL_CONFIG_INDEX_BITWIDTH = "tl.config_index_bitwidth"
    TL_CPU_PARALLEL = "tl.cpu_parallel"
    TL_CPU_PARALLEL_MIN_TRIP = "tl.cpu_parallel_min_trip"
    TL_CUDA_COMPILER = "tl.cuda_compiler"
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = "tl.debug_merge_shared_memory_allocations"
    TL_DISABLE_BUFFER_INIT_CHECK = "tl.disable_buffer_init_check"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_LOOP_UNSWITCHING = "tl.disable_loop_unswitching"
    TL_DISABLE_OUT_OF_BOUND_WARNING = "tl.disable_out_of_bound_warning"
    TL_DISABLE_PRELOWER_SEMANTIC_CHECK = "tl.disable_prelower_semantic_check"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_DISABLE_SHARED_MEMORY_REUSE = "tl.disable_shared_memory_reuse"
    TL_DISABLE_SHUFFLE_ELECT = "tl.disable_shuffle_elect"
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_EMIT_LINE_DIRECTIVES = "tl.emit_line_directives"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"
    TL_ENABLE_AUTO_SCHEDULE = "tl.enable_auto_schedule"
    TL_ENABLE_AUTO_WARP_SPECIALIZATION = "tl.enable_auto_warp_specialization"
    TL_ENABLE_FP32X2_REDUCTION = "tl.enable_fp32x2_reduction"
    TL_ENABLE_LOWER_LDGSTG = "tl.enable_lower_ldgstg"
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = "tl.enable_lower_ldgstg_predicated"
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = "tl.enable_ptxas_verbose_output"
    TL_ENABLE_REDUCER_PLAN_VERBOSE = "tl.enable_reducer_plan_verbose"
    TL_ENABLE_VECTORIZE_PLANNER_VERBOSE = "tl.enable_vectorize_planner_verbose"
    TL_FORCE_LET_INLINE = "tl.force_let_inline"
    TL_IF_STMT_BINDING_INLINE_REPLAYABLE_BINDS = "tl.if_stmt_binding_inline_replayable_binds"
    TL_LAYOUT_COST_MODEL = "tl.layout_cost_model"
    TL_LAYOUT_VISUALIZATION_ENABLE = "tl.layout_visualization_enable"
    TL_LAYOUT_VISUALIZATION_FORMATS = "tl.layout_visualization_formats"
    TL_LOOP_UNSWITCHING_ALLOW_NON_TRIVIAL_ELSE = "tl.loop_unswitching_allow_non_trivial_else"
    TL_PASS_PROFILE = "tl.pass_profile"
    TL_PASS_PROFILE_THRESHOLD_MS = "tl.pass_profile_threshold_ms"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    TL_REDUCER_FORCE_BASELINE = "tl.reducer_force_baseline"
    TL_SIMPLIFY = "tl.Simplify"
    TL_SIMPLIFY_APPLY_CONSTRAINTS_TO_BOOLEAN_BRANCHES = "apply_constraints_to_boolean_branches"
    TL_SIMPLIFY_CONVERT_BOOLEAN_TO_AND_OF_ORS = "convert_boolean_to_and_of_ors"
    TL_SIMPLIFY_ENABLE_LET_INLINE = "enable_simplify_let_inline"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_PROVE_CONDITIONAL = "propagate_knowns_to_prove_conditional"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_SIMPLIFY_EXPRESSIONS = "propagate_knowns_to_simplify_expressions"
    TL_SIMPLIFY_TRANSITIVELY_PROVE_INEQUALITIES = "transitively_prove_inequalities"
    TL_STORAGE_REWRITE_DETECT_INPLACE = "tl.storage_rewrite_detect_inplace"


_NOT_BUILT = {
    PassConfigKey.TIR_ADD_LOWER_PASS,
    PassConfigKey.CUDA_KERNELS_OUTPUT_DIR,
    PassConfigKey.TL_ENABLE_DUMP_IR,
    PassConfigKey.TL_DUMP_IR_DIR,
}
_FAST_MATH_FLAGS = ("--use_fast_math", "-use_fast_math")
_APPROXIMABLE = ("div", "exp", "exp2", "exp10", "log", "log2", "log10", "sqrt", "rsqrt", "sin", "cos", "tanh")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Configured(Program):
    """A program that brings options of its own."""

    pass_configs: Mapping[Any, object]
    compile_flags: tuple[str, ...]


def _key(name: object) -> PassConfigKey:
    text = str(getattr(name, "value", name))
    try:
        return PassConfigKey(text)
    except ValueError:
        close = difflib.get_close_matches(text, [key.value for key in PassConfigKey], 1)
        hint = f"Did you mean {close[0]!r}?" if close else "The keys are those of tilebridge.PassConfigKey."
        raise UnsupportedError(f"unknown pass config {text!r}", hint=hint) from None


def _flags(flags: Any) -> list[str]:
    return [word for flag in ([flags] if isinstance(flags, str) else flags or ()) for word in shlex.split(flag)]


def _operations(names: Any) -> frozenset[str]:
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if unknown := [name for name in listed if name not in _APPROXIMABLE]:
        hint = f"Give a list of some of {', '.join(_APPROXIMABLE)}."
        raise UnsupportedError(f"the pass config APPROXIMATE names {unknown[0]!r}", hint=hint)
    return frozenset(str(name).upper() for name in listed)


def to_options(
    pass_configs: Mapping[Any, object] | None, compile_flags: str | Sequence[str] | None, base: Options | None = None
) -> Options:
    """What is not mentioned stays as in `base`."""
    configs, base = {_key(name): value for name, value in (pass_configs or {}).items()}, base or Options()
    for key, value in configs.items():
        if value and key in _NOT_BUILT:
            raise UnsupportedError(f"the pass config {key.name} ({key.value!r}) is not supported", hint="Remove it.")
    flags = [*base.compile_flags, *_flags(configs.get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS)), *_flags(compile_flags)]
    # Fast math is expressed in the emitted source, so that every backend gives it one meaning.
    others = tuple(flag for flag in flags if flag not in _FAST_MATH_FLAGS)
    return dataclasses.replace(
        base,
        fast_math=bool(configs.get(PassConfigKey.TL_ENABLE_FAST_MATH, base.fast_math)) or len(others) < len(flags),
        approximate=base.approximate | _operations(configs.get(PassConfigKey.APPROXIMATE, ())),
        warp_specialize=not configs.get(PassConfigKey.TL_DISABLE_WARP_SPECIALIZED, not base.warp_specialize),
        bulk_copies=not configs.get(PassConfigKey.TL_DISABLE_TMA_LOWER, not base.bulk_copies),
        automatic_barriers=not configs.get(PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC, not base.automatic_barriers),
        compile_flags=others,
    )
