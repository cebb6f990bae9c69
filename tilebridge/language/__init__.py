"""The tile language: `import tilebridge.language as T`. It is source-compatible with `tilelang.language`."""

# Every import here is a public name.
# ruff: noqa: F401
# mypy: implicit-reexport

from tilebridge.frontends.tile import declarations as _declarations
from tilebridge.frontends.tile import dtypes as _dtypes
from tilebridge.frontends.tile import intrinsics as _intrinsics
from tilebridge.frontends.tile import layouts as _layouts
from tilebridge.frontends.tile import unbuilt as _unbuilt
from tilebridge.frontends.tile import vectors as _vectors
from tilebridge.frontends.tile.allocation import (
    alloc_buffer,
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_var,
    reshape,
    view,
)
from tilebridge.frontends.tile.atomics import (
    atomic_add,
    atomic_addx2,
    atomic_addx4,
    atomic_and,
    atomic_cas,
    atomic_exchange,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_xor,
)
from tilebridge.frontends.tile.control import loop_break
from tilebridge.frontends.tile.copies import clear, copy, fill
from tilebridge.frontends.tile.debugging import device_assert, print, print_line
from tilebridge.frontends.tile.declarations import Ref, const, dynamic, empty, make_tensor, scalar
from tilebridge.frontends.tile.dtypes import dtype
from tilebridge.frontends.tile.externs import call_extern, import_source
from tilebridge.frontends.tile.functions import PrimFunc, macro, prim_func
from tilebridge.frontends.tile.grid_sync import sync_grid
from tilebridge.frontends.tile.intrinsics import (
    access_ptr,
    acosh,
    address_of,
    all_of,
    any_of,
    asinh,
    atanh,
    clamp_symmetric,
    dp4a,
    evaluate,
    im2col,
    ldexp,
    nextafter,
    ptx_cp_async,
    transpose,
)
from tilebridge.frontends.tile.kernels import (
    Kernel,
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_block_extents,
    get_lane_idx,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    get_thread_extents,
    get_warp_group_idx,
    get_warp_idx,
    thread_binding,
    use_swizzle,
)
from tilebridge.frontends.tile.layouts import Layout, annotate_layout, annotate_safe_value, sblock
from tilebridge.frontends.tile.loops import Parallel, Persistent, Pipelined, grid, serial, unroll, vectorized
from tilebridge.frontends.tile.matrices import GemmWarpPolicy, gemm
from tilebridge.frontends.tile.random import rng_init, rng_rand, rng_rand_float
from tilebridge.frontends.tile.reducers import (
    alloc_reducer,
    attr,
    comm_reducer,
    finalize_reducer,
    reducer_init,
    reducer_update,
    tvm_thread_allreduce,
)
from tilebridge.frontends.tile.reductions import (
    cummax,
    cumsum,
    fold,
    reduce,
    reduce_absmax,
    reduce_abssum,
    reduce_bitand,
    reduce_bitor,
    reduce_bitxor,
    reduce_max,
    reduce_min,
    reduce_sum,
    scan,
)
from tilebridge.frontends.tile.roles import (
    alloc_barrier,
    mbarrier_arrive,
    mbarrier_arrive_expect_tx,
    mbarrier_wait_parity,
    shuffle_elect,
    tma_copy,
    ws,
)
from tilebridge.frontends.tile.scalars import (
    And,
    Cast,
    Not,
    Or,
    abs,
    acos,
    align_up,
    asin,
    atan,
    atan2,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cast,
    ceil,
    ceildiv,
    clamp,
    clz,
    copysign,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    exp10,
    expm1,
    floor,
    floordiv,
    floormod,
    fma,
    if_then_else,
    index_to_coordinates,
    infinity,
    isfinite,
    isinf,
    isnan,
    let,
    log,
    log1p,
    log2,
    log10,
    max,
    max_value,
    meta_var,
    min,
    min_value,
    nan,
    nearbyint,
    operation,
    popcount,
    pow,
    round,
    rsqrt,
    shift_left,
    shift_right,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)
from tilebridge.frontends.tile.signatures import annotate_compile_flags, annotate_pass_configs
from tilebridge.frontends.tile.threads import (
    named_barrier_arrive,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    sync_threads,
    sync_warp,
    thread_group,
    thread_return,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)
from tilebridge.frontends.tile.values import Value as PrimExpr
from tilebridge.frontends.tile.vectors import (
    Broadcast,
    abs2,
    add2,
    extract_lane,
    fma2,
    max2,
    min2,
    mul2,
    reinterpret,
    sub2,
)
from tilebridge.frontends.tile.votes import (
    all_sync,
    any_sync,
    ballot,
    ballot_sync,
    match_all_sync,
    match_any_sync,
    syncthreads_and,
    syncthreads_count,
    syncthreads_or,
    warp_scan_bitand,
    warp_scan_bitor,
    warp_scan_max,
    warp_scan_min,
    warp_scan_sum,
)
from tilebridge.language import fp8

Tensor = Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = _declarations.TensorKind()
StridedTensor = _declarations.StridedKind()
Fragment = PartialFragment = _layouts.LayoutHint
_all_dtypes = _dtypes.NAMES
ptr = handle = _declarations.Pointer

bool = dtype("bool")
int8 = dtype("int8")
int16 = short = dtype("int16")
int32 = int = dtype("int32")
int64 = long = dtype("int64")
uint8 = dtype("uint8")
uint16 = dtype("uint16")
uint32 = uint = dtype("uint32")
uint64 = dtype("uint64")
float8_e4m3fn = float8_e4m3 = dtype("float8_e4m3fn")
float8_e5m2 = dtype("float8_e5m2")
int4 = dtype("int4")
uint4 = dtype("uint4")
float4_e2m1fn = dtype("float4_e2m1fn")
float8_e8m0fnu = dtype("float8_e8m0fnu")
float16 = half = dtype("float16")
bfloat16 = dtype("bfloat16")
tfloat32 = dtype("tfloat32")
float32 = float = dtype("float32")
float64 = double = dtype("float64")

# Other spellings.
Select = where = if_then_else
Serial, Unroll, Vectorized, parallel = serial, unroll, vectorized, Parallel
Var = PrimExpr
cdiv, fabs, fmod, symbolic = ceildiv, abs, truncmod, dynamic
get_warp_idx_sync = get_warp_idx
__exp, __exp10, __log, __log2, __log10, __sin, __cos, __tan = exp, exp10, log, log2, log10, sin, cos, tan
__ffs, __ldg = _intrinsics.find_first_set, _vectors.load_read_only
match_buffer, c2d_im2col, call_pure_extern = make_tensor, im2col, call_extern
ldg32, ldg64, ldg128, ldg256 = lds32, lds64, lds128, _ = [_vectors.wide_load(32 << shift) for shift in range(4)]
stg32, stg64, stg128, stg256 = sts32, sts64, sts128, _ = [_vectors.wide_store(32 << shift) for shift in range(4)]
barrier_arrive = cp_async_barrier_noinc = mbarrier_arrive
barrier_wait, WarpSpecialize = mbarrier_wait_parity, ws
block = sblock

# An asynchronous operation is finished before the next statement, so there is nothing to wait for or to fence.
async_copy, wgmma_gemm = copy, gemm
wait_wgmma = warpgroup_arrive = warpgroup_commit_batch = warpgroup_wait = warpgroup_fence_operand = _unbuilt.hint
ptx_commit_group = ptx_wait_group = tma_store_arrive = tma_store_wait = mbarrier_expect_tx = _unbuilt.hint
fence_proxy_async = pdl_sync = pdl_trigger = _unbuilt.hint

# Hints that change no result.
assume = annotate_l2_hit_ratio = annotate_min_blocks_per_sm = annotate_restrict_buffers = _unbuilt.hint
annotate_consumer_reg_alloc = annotate_producer_reg_dealloc = disable_warp_group_reg_alloc = _unbuilt.hint
no_set_max_nreg = set_max_nreg = inc_max_nreg = dec_max_nreg = func_attr = reads = writes = _unbuilt.hint


def __getattr__(name: str) -> _vectors.VectorType:
    """Vector dtypes, such as `T.float32x4`."""
    if vector := _vectors.VectorType.named(name):
        return vector
    raise _unbuilt.refuse("T", name, globals())
