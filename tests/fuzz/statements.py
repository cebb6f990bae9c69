"""Random tile statements.

Each function below appends one kind of statement. Every value that a program computes reaches a tensor.
"""

import contextlib
import math

from tests.fuzz import expressions, threads
from tests.fuzz.arrays import numpy_dtype
from tests.fuzz.writer import FLOATS, INTEGERS, Tile

_DEEPEST = 3
_LARGEST_TILE = 1 << 16
"""In bytes."""


def several(writer, count):
    simple = (elementwise, elementwise, elementwise, copy, copy, reduction, reduction, scan, gemm, atomic, view)
    for _ in range(count):
        nested = (branch, loop, pipeline, writer.pick(loop, running_sums)) if writer.depth < _DEEPEST - 1 else ()
        own = () if writer.has_roles else (per_thread, per_thread)
        writer.pick(*simple, *own, several_stores, *nested)(writer)
        if not writer.depth and not writer.may_return and writer.chance(3):
            writer.line("T.sync_grid()")


@contextlib.contextmanager
def scope(writer, counter=None):
    """The tiles set within it are stored at its end, unless something has read them."""
    outer = len(writer.tiles)
    writer.counters += [counter] if counter else []
    yield
    for tile in writer.tiles[outer:]:
        if tile.space != "global" and (not tile.is_read or writer.chance(15)):
            store(writer, tile)
    del writer.tiles[outer:]
    if counter:
        writer.counters.pop()


def _dtype_for(writer, shape):
    dtype = writer.dtype()
    return dtype if math.prod(shape) <= 2048 or numpy_dtype(dtype).itemsize <= 4 else "float32"


def _start(writer, tile):
    """A box of a tensor, as a slice or as its first element."""
    return tile.at([0] * len(tile.shape)) if writer.chance(60) else tile


def load(writer, shape, dtype=None, space=None):
    tile = writer.allocate(shape, dtype or _dtype_for(writer, shape), space)
    source = writer.tensor(shape, writer.dtype() if writer.chance(10) else tile.dtype, writable=False)
    writer.line(f"T.copy({_start(writer, source)}, {tile})")
    writer.tiles.append(tile)
    return tile


def store(writer, tile):
    dtype = writer.pick("float32", "float16", "int32") if writer.chance(25) else tile.dtype
    dest = writer.tensor(tile.shape, dtype, writable=True)
    if tile.space == "fragment" and writer.chance(15) and tile.size * numpy_dtype(dtype).itemsize <= writer.room:
        tile, inner = writer.allocate(tile.shape, dtype, "shared"), tile
        writer.line(f"T.copy({inner}, {tile})")
    writer.line(f"T.copy({tile}, {_start(writer, dest)})")
    return dest


def existing(writer, suits=lambda _: True, shape=None, **options):
    """A tile that holds values: mostly a recent one, else one that is loaded now."""
    found = [tile for tile in writer.tiles if suits(tile) and shape in (None, tile.shape)]
    if found and writer.chance(85):
        return writer.pick(*found[-3:], writer.pick(*found))
    return load(writer, shape or writer.shape(), **options)


def _on_chip(tile):
    return tile.space != "global"


def _is_buffer(tile):
    return _on_chip(tile) and not tile.origin


def operand(writer, suits=_on_chip, **options):
    tile = existing(writer, suits, **options)
    tile.is_read = True
    return tile


def _changed(writer, tile):
    """Makes sure that the tile is stored, whatever has read it so far."""
    for other in writer.tiles:
        other.is_read &= other.storage != tile.storage
    return tile


def result(writer, shape, dtype=None):
    """A tile to write, and whether it already holds values."""
    found = [tile for tile in writer.tiles if tile.shape == shape and tile.writable and dtype in (None, tile.dtype)]
    if found and writer.chance(65 if writer.depth else 35):
        return _changed(writer, writer.pick(*found)), True
    return writer.allocate(shape, dtype or _dtype_for(writer, shape)), False


def _keep(writer, tile):
    if tile not in writer.tiles:
        writer.tiles.append(tile)


def _part(writer, tile, shape=None):
    """A box of the tile, perhaps at a place that changes with a counter."""
    writer.kinds.add("slice")
    shape = shape or [writer.pick(n, -(-n // 2), writer.below(n) + 1) for n in tile.shape]
    name, _ = writer.pick(*writer.blocks, *writer.counters)
    starts = [
        writer.pick(0, n - part, writer.below(n - part + 1), f"{name} % {n // part} * {part}") if part < n else 0
        for n, part in zip(tile.shape, shape, strict=True)
    ]
    return tile.part(starts, shape)


def copy(writer):
    writer.kinds.add("copy")
    source = operand(writer, lambda _: True)
    way = writer.pick("whole", "whole", "slices", "slices", "fill", "store", "refill")
    if way == "store":
        writer.tiles.append(store(writer, source) if _on_chip(source) else load(writer, source.shape))
        writer.tiles[:] = dict.fromkeys(writer.tiles)
    elif way == "whole":
        dest, _ = result(writer, source.shape)
        writer.line(f"T.copy({source}, {dest})")
        _keep(writer, dest)
    else:
        dest = _changed(writer, existing(writer, lambda tile: tile.writable and len(tile.shape) == len(source.shape)))
        if way == "slices" and len(dest.shape) == len(source.shape):
            shape = [writer.pick(n, -(-n // 2), writer.below(n) + 1) for n in map(min, source.shape, dest.shape)]
            writer.line(f"T.copy({_part(writer, source, shape)}, {_part(writer, dest, shape)})")
            return
        source.is_read, part = False, _part(writer, dest) if writer.chance(60) else dest
        if way == "refill":
            writer.line(f"T.copy({writer.tensor(part.shape, part.dtype, writable=False)}, {part})")
        else:
            writer.line(f"T.fill({part}, {writer.pick(0, 1, 3)})")


def _parallel(writer, shape, dynamic=False):
    axes = list(zip("ijk", shape, strict=False))
    order = axes[::-1] if writer.chance(10) else axes
    extents = [writer.dynamic(count) if dynamic and count > 1 else str(count) for _, count in order]
    return axes, writer.block(f"for {', '.join(name for name, _ in order)} in T.Parallel({', '.join(extents)})")


def elementwise(writer):
    writer.kinds.add("elementwise")
    first = existing(writer)
    shape = first.shape if writer.chance(75) else writer.shape()
    dest, is_set = result(writer, shape)
    if writer.chance(12):
        dest, is_set = writer.tensor(shape, writer.dtype(), writable=True), True
    elif is_set and writer.chance(20):
        _keep(writer, dest)
        dest = _part(writer, dest)
    tiles = [tile for tile in writer.tiles if tile.storage != dest.storage]
    if writer.chance(25):
        tiles.append(writer.tensor(writer.pick(dest.shape, dest.shape[-1:]), writer.dtype(), writable=False))
    dynamic = writer.chance(5)
    # Only in these loops do all points read before any writes. In others that would be a race.
    is_ordered = not dynamic and (dest.space != "global" or dest.size <= 64 * writer.threads)
    axes, block = _parallel(writer, dest.shape, dynamic)
    with block:
        _assign(writer, dest, axes, tiles, is_set, shifted=is_set and is_ordered and writer.chance(25))
    if dest.space == "global" or not dest.origin:
        _keep(writer, dest)
    _changed(writer, dest)


def _assign(writer, dest, axes, tiles, is_set, shifted):
    """The body of a parallel loop that sets one element of `dest`."""
    own = dest.at([name for name, _ in axes])
    names = [own] * is_set
    if shifted:
        names.append(dest.at([expressions.index(writer, n, [(f"({n - 1} - {name})", n)]) for name, n in axes]))
    if writer.chance(20):
        writer.line(f"{(name := writer.name('v'))} = {expressions.value(writer, axes, tiles, names)}")
        names.append(name)
    if writer.chance(12):
        total, step, trips = writer.name("total"), writer.name("r"), writer.pick(2, 3, writer.extents[2] % 9 + 1)
        writer.line(f'{total} = T.alloc_var("{writer.pick("float32", "int32")}", 0)')
        with writer.block(f"for {step} in T.{writer.pick('serial', 'unroll')}({trips})"):
            writer.line(f"{total} += {expressions.value(writer, [*axes, (step, trips)], tiles, depth=1)}")
        names.append(total)
    if writer.chance(25):
        writer.kinds.add("branch")
        with writer.block(f"if {expressions.condition(writer, axes, tiles)}"):
            writer.line(f"{own} = {expressions.value(writer, axes, tiles, names)}")
        if is_set and writer.chance(50):
            return
        with writer.block("else"):
            writer.line(f"{own} = {expressions.value(writer, axes, tiles, names, depth=1)}")
        return
    writer.line(f"{own} {writer.pick('=', '+=') if is_set else '='} {expressions.value(writer, axes, tiles, names)}")
    if writer.chance(12):
        other = writer.tensor(dest.shape, "float32", writable=True)
        writer.line(f"{other.at([name for name, _ in axes])} = {expressions.value(writer, axes, tiles, [own], 1)}")


def several_stores(writer):
    """One parallel loop changes several tiles, some at other places than its own, and reads any of them anywhere."""
    writer.kinds.add("several stores")
    chosen = [existing(writer, lambda tile: _on_chip(tile) and tile.writable) for _ in range(writer.pick(2, 3))]
    first, dests = chosen[-1], {tile.storage: tile for tile in chosen}
    # A read that is spelt like a write counts as the same point's, so to share a single cell would be a race.
    tiles = [t for t in writer.tiles if _on_chip(t) and dests.get(t.storage, t) is t and (t.size > 1 or t is first)]
    axes, block = _parallel(writer, first.shape)
    number = " + ".join(f"{name} * {math.prod(first.shape[axis + 1 :])}" for axis, (name, _) in enumerate(axes))
    with block:
        for dest in list(dests.values())[:: writer.pick(1, -1)]:
            if dest.shape == first.shape and writer.chance(80):
                place, masked = dest.at([name for name, _ in axes]), False
            else:
                step = writer.pick(*(n for n in (1, 1, -1, 3, 7) if math.gcd(n, dest.size) == 1))
                place = threads.element(dest, f"((({number}) * {step} + {writer.below(5)}) % {dest.size})")
                masked = dest.size < first.size
            with writer.block(f"if {number} < {dest.size}") if masked else contextlib.nullcontext():
                writer.line(f"{place} = {expressions.value(writer, axes, tiles, [place], depth=1)}")
    for dest in dests.values():
        _changed(writer, dest)


def reduction(writer):
    writer.kinds.add("reduction")
    source = operand(writer, _is_buffer)
    source = _part(writer, source) if writer.chance(15) else source
    dim = writer.pick(len(source.shape) - 1, writer.below(len(source.shape)))
    kept = source.shape[:dim] + (1,) * (len(source.shape) == 1 or writer.chance(10)) + source.shape[dim + 1 :]
    if writer.chance(10):
        _argmax(writer, source, dim, kept)
        return
    if writer.chance(8):
        _sum_in_a_loop(writer, source)
        return
    dest, is_set = result(writer, kept, writer.pick(None, source.dtype, "float32"))
    if not _on_chip(dest):
        dest, is_set = writer.allocate(kept, source.dtype), False
    bitwise = ("bitand", "bitor", "bitxor") if {source.dtype, dest.dtype} <= set(INTEGERS) else ()
    kind = writer.pick("sum", "sum", "sum", "max", "max", "min", "abssum", "absmax", *bitwise)
    writer.line(f"T.reduce_{kind}({source}, {dest}, dim={dim}, clear={not (is_set and writer.chance(70))})")
    _keep(writer, dest)


def _sum_in_a_loop(writer, source):
    """Several points of a parallel loop add to one element."""
    if source.size > 256:  # They take turns, which is slow to simulate.
        source.is_read, source = False, _part(writer, source, [min(extent, 12) for extent in source.shape])
    dest = load(writer, (writer.pick(source.shape[0], source.shape[0], 3),), writer.pick("int32", "int64"))
    axes, block = _parallel(writer, source.shape)
    with block:
        place = dest.at([expressions.index(writer, dest.size, axes)])
        writer.line(f"{place} += T.{dest.dtype}({source.at([name for name, _ in axes])})")


def _argmax(writer, source, dim, kept):
    values, places = writer.allocate(source.shape, "float32", "fragment"), writer.allocate(source.shape, "int32")
    axes, block = _parallel(writer, source.shape)
    position = [name for name, _ in axes]
    with block:
        writer.line(f"{values.at(position)} = {source.at(position)}")
        writer.line(f"{places.at(position)} = {position[dim]}")
    best, where = writer.allocate(kept, "float32"), writer.allocate(kept, "int32")
    combine = "lambda a, p, b, q: (T.max(a, b), T.if_then_else(a > b or (a == b and p < q), p, q))"
    writer.line(f"T.fold(({values}, {places}), ({best}, {where}), {dim}, {combine}, (-1e30, 1000))")
    writer.tiles += [best, where]


def scan(writer):
    writer.kinds.add("scan")
    source = operand(writer, _is_buffer)
    if writer.chance(30):
        dest = source = _part(writer, _changed(writer, source)) if writer.chance(25) else _changed(writer, source)
    else:
        dest = writer.allocate(source.shape, writer.pick(source.dtype, "float32", "int32"))
        writer.tiles.append(dest)
    options = f"dim={writer.below(len(source.shape))}, reverse={writer.chance(30)}"
    writer.line(f"T.cum{writer.pick('sum', 'sum', 'max')}({source}, {dest}, {options})")


def _accumulator(writer, shape, dtype):
    """A tile that a GEMM may add to."""
    found = [tile for tile in writer.tiles if (tile.shape, tile.dtype) == (shape, dtype) and _on_chip(tile)]
    found = [tile for tile in found if tile.writable]
    if found and writer.chance(60):
        return _changed(writer, writer.pick(*found))
    if writer.chance(15):
        return load(writer, shape, dtype, "fragment")
    writer.tiles.append(tile := writer.allocate(shape, dtype, "fragment"))
    writer.line(f"T.clear({tile})")
    return tile


def _product_dtypes(writer):
    narrow = ("float16", "float16", "bfloat16")
    wide = ("float32",) * (math.prod(writer.extents) <= 1 << 16)  # Multiply-add loops are slow to simulate.
    dtype = writer.pick(*narrow, *narrow, *narrow * (writer.style == "hopper"), *wide, "int8", "float8_e4m3fn")
    return dtype, "int32" if dtype == "int8" else "float16" if dtype == "float16" and writer.chance(8) else "float32"


def _matrix(writer, shape, dtype, may_be_fragment):
    """An operand of a GEMM: fresh from a tensor, a slice of a larger tile, or what earlier statements computed."""
    fits = math.prod(shape) * numpy_dtype(dtype).itemsize * 2 <= writer.room
    earlier = [tile for tile in writer.tiles if tile.shape == shape and not tile.dtype.startswith("float8")]
    if earlier and not dtype.startswith("float8") and writer.chance(50):
        source = writer.pick(*earlier)
        source.is_read = True
        if source.dtype == dtype and _on_chip(source):
            return source
        tile = writer.allocate(shape, dtype, "fragment" if may_be_fragment or not fits else "shared")
        writer.line(f"T.copy({source}, {tile})")
        return tile
    space = "fragment" if not fits or (may_be_fragment and writer.chance(15)) else "shared"
    larger = writer.pick((2 * shape[0], shape[1]), (shape[0], 2 * shape[1])) if fits and writer.chance(10) else shape
    tile = writer.allocate(larger, dtype, space, copies=1 + bool(writer.counters))
    writer.line(f"T.copy({_start(writer, writer.tensor(larger, dtype, writable=False))}, {tile})")
    if not dtype.startswith("float8"):
        tile.is_read = True
        writer.tiles.append(tile)
    return tile if larger == shape else _part(writer, tile, shape)


def gemm(writer, c=None, dtype=None):
    writer.kinds.add("gemm")
    m, n, k = writer.extents
    if c is None:
        dtype, total = _product_dtypes(writer)
        n, k = writer.pick((n, k), (k, n))
        c = _accumulator(writer, (m, n), total)
    elif c.shape != (m, n):
        n, k = k, n
    others, writer.tiles = writer.tiles, [tile for tile in writer.tiles if tile.storage != c.storage]
    transposes = writer.chance(15), writer.chance(50 if dtype in FLOATS else 90)
    a = _matrix(writer, (k, m) if transposes[0] else (m, k), dtype, may_be_fragment=True)
    b = _matrix(writer, (n, k) if transposes[1] else (k, n), dtype, may_be_fragment=writer.chance(10))
    writer.tiles = list(dict.fromkeys(others + writer.tiles))
    options = [f"transpose_{name}=True" for name, chosen in zip("AB", transposes, strict=True) if chosen]
    if writer.chance(20):
        options.append(f"policy=T.GemmWarpPolicy.{writer.pick('FullRow', 'FullCol')}")
    if writer.chance(12):
        options.append(f"clear_accum={writer.pick(True, *(f'{name} == 0' for name, _ in writer.counters))}")
    writer.line(f"T.gemm({', '.join(map(str, [a, b, _changed(writer, c), *options]))})")


def trip_count(writer, most):
    """The text of a trip count that is at most `most`."""
    block, _ = writer.blocks[0]
    return writer.pick(
        *[lambda: str(most)] * 4,
        lambda: writer.dynamic(most),
        lambda: f"T.min({block} + {writer.below(2)}, {most})",
        lambda: f"T.min({writer.scalar()}, {most})",
    )()


def pipeline(writer):
    writer.kinds.add("pipeline")
    m, n, k = writer.extents
    dtype, total = _product_dtypes(writer)
    c = _accumulator(writer, (m, writer.pick(n, n, k)), total) if writer.chance(85) else None
    name, trips = writer.name("k"), writer.pick(2, 3, 4, 5, 1)
    chained = c and dtype in ("float16", "bfloat16") and writer.chance(30)
    if chained:
        fits = 2 * m * k <= writer.room
        query = load(writer, (m, k), dtype, writer.pick("shared" if fits else "fragment", "fragment", None))
        rows = load(writer, (m,), "float32", "fragment")
    header = f"for {name} in T.Pipelined({trip_count(writer, trips)}, num_stages={writer.pick(2, 3, 0, 1, 4)})"
    with writer.block(header), scope(writer, (name, trips)):
        if c is None:
            load(writer, writer.shape(), None, "shared" if writer.room > _LARGEST_TILE // 2 else None)
        elif chained:
            _chained_products(writer, query, rows, c)
        else:
            if writer.chance(30):
                gemm(writer)
            several(writer, writer.pick(0, 0, 0, 1))
            gemm(writer, c, dtype)
        several(writer, writer.pick(0, 0, 1, 2) + (c is None))


def _chained_products(writer, query, rows, total):
    """The outline of attention: a product is masked, reduced by rows and narrowed, and feeds a second one."""
    (m, k), n, dtype = query.shape, writer.pick(*writer.extents[1:]), query.dtype
    known, writer.tiles = writer.tiles, []
    scores, weights = writer.allocate((m, n), "float32", "fragment"), writer.allocate((m, n), dtype, "fragment")
    axes, each = list(zip("ij", (m, n), strict=True)), f"for i, j in T.Parallel({m}, {n})"
    keys = _matrix(writer, (n, k), dtype, may_be_fragment=False)
    masks = writer.chance(50)
    with writer.block(each) if masks else contextlib.nullcontext():
        mask = f"{scores}[i, j] = T.if_then_else({expressions.condition(writer, axes, [])}, 0, -9)"
        writer.line(mask if masks else f"T.clear({scores})")
    writer.line(f"T.gemm({query}, {keys}, {scores}, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)")
    writer.line(f"T.reduce_{writer.pick('max', 'min')}({scores}, {rows}, dim=1, clear=False)")
    with writer.block(each):
        writer.line(f"{scores}[i, j] = T.clamp({scores}[i, j] - {rows}[i], -30, 30)")
    writer.line(f"T.copy({scores}, {weights})")
    if writer.chance(70):
        with writer.block(f"for i, j in T.Parallel{total.shape}"):
            writer.line(f"{total}[i, j] *= T.clamp({rows}[i], -1, 2)")
    writer.tiles = []
    values = _matrix(writer, (n, total.shape[1]), dtype, may_be_fragment=False)
    writer.line(f"T.gemm({weights}, {values}, {total}, policy=T.GemmWarpPolicy.FullRow)")
    writer.tiles, query.is_read = known, True


def loop(writer):
    writer.kinds.add("loop")
    existing(writer)
    name, trips = writer.name("k"), writer.pick(2, 3)
    way = writer.pick("serial", "serial", "unroll", "while", "exits")
    if way == "while":
        _while(writer, name, trips)
        return
    header = f"T.unroll({trips})" if way == "unroll" else f"T.serial({trip_count(writer, trips)})"
    with writer.block(f"for {name} in {header}"), scope(writer, (name, trips)):
        several(writer, writer.pick(1, 2))
        if way == "exits":
            with writer.block(f"if {expressions.condition(writer, [], writer.tiles)}"):
                writer.line(writer.pick("break", "continue"))
            several(writer, 1)


def running_sums(writer):
    """A loop sums the rows of one or two tiles, and combines the sums with totals that outlast it."""
    writer.kinds.update(["loop", "reduction"])
    shape, dtype = writer.extents[:2], writer.pick("int32", "int32", "int64", "float32")
    dim, name, trips = writer.pick(1, 1, 0), writer.name("k"), writer.pick(2, 3)
    kept = (shape[1 - dim],)
    totals = [load(writer, kept, dtype, "fragment") for _ in range(writer.pick(1, 2))]
    each = f"for i in T.Parallel({kept[0]})"
    with writer.block(f"for {name} in T.serial({trip_count(writer, trips)})"), scope(writer, (name, trips)):
        sums = [writer.allocate(kept, dtype, "fragment") for _ in range(writer.pick(1, 2))]
        for dest in sums:
            (terms := load(writer, shape, dtype, "fragment")).is_read = True
            writer.line(f"T.reduce_sum({terms}, {dest}, dim={dim})")
        for total in totals:
            own, a, b, other = (tile.at("i") for tile in (total, sums[0], sums[-1], writer.pick(*totals)))
            term = writer.pick(a, b, f"{a} * {b}", f"{a} * 3", f"({a} + {b})", f"({a} + {other})", f"({a} + 1)")
            with writer.block(each):
                writer.line(f"{own} = {writer.pick(own, own, f'{own} * -2', f'{own} * {b}')} + {term}")
        several(writer, writer.pick(0, 0, 0, 1))


def _while(writer, name, trips):
    """The counter is a variable of each thread, or an element of a tile."""
    if writer.chance(50):
        counter = writer.name("count")
        writer.line(f'{counter} = T.alloc_var("int32", 0)')
    else:
        tile = writer.allocate((writer.pick(1, writer.extents[0]),), "int32")
        counter = tile.at([writer.below(tile.size)])
        writer.line(f"T.clear({tile})")
    with writer.block(f"while {counter} < {trips}"):
        writer.line(f"{name} = {counter}")
        with scope(writer, (name, trips)):
            several(writer, writer.pick(1, 2))
        with writer.block(f"for i in T.Parallel({tile.size})") if "[" in counter else contextlib.nullcontext():
            writer.line(f"{tile}[i] += 1" if "[" in counter else f"{counter} += 1")


def branch(writer):
    writer.kinds.add("branch")
    existing(writer)
    for header in [f"if {expressions.condition(writer, [], writer.tiles)}", "else"][: writer.pick(1, 2)]:
        with writer.block(header), scope(writer):
            several(writer, writer.pick(1, 2))


def atomic(writer):
    writer.kinds.add("atomic")
    source = operand(writer)
    dtype = writer.pick("int32", "int32", "float32", "float32", writer.dtype())
    kind = writer.pick("add", "add", "add", "max", "min", *("and", "or", "xor") * (dtype in ("int32", "int64")))
    kind = "max" if kind == "add" and dtype == "bfloat16" else kind
    way = writer.pick("tile", "tile", "scatter", "scatter", "shared", "previous")
    if way == "tile":
        dest = writer.tensor(source.shape, dtype, writable=True, common=True)
        writer.line(f"T.atomic_{kind}({_start(writer, dest) if kind in ('add', 'max', 'min') else dest}, {source})")
        return
    shape = source.shape if way == "previous" else writer.pick(source.shape[:1], source.shape[-1:], (1,), (7,), (64,))
    if way == "shared":
        dest = load(writer, shape, dtype, "shared")
    else:
        dest = writer.tensor(shape, dtype, writable=True, common=way == "scatter")
    tiles = [tile for tile in writer.tiles if tile is not dest]
    old = writer.allocate(shape, dtype) if way == "previous" else None
    axes, block = _parallel(writer, source.shape)
    position = [name for name, _ in axes]
    place = dest.at(position if old else [expressions.index(writer, shape[0], axes, tiles)])
    value = writer.pick(source.at(position), "1", expressions.value(writer, axes, tiles, [source.at(position)], 1))
    masked = not old and writer.chance(25)
    with (
        block,
        writer.block(f"if {expressions.condition(writer, axes, tiles)}") if masked else contextlib.nullcontext(),
    ):
        call = f"T.atomic_{kind}({place}, {value}{', return_prev=True' if old else ''})"
        writer.line(f"{old.at(position)} = {call}" if old else call)
    writer.tiles += [old] if old else []


def view(writer):
    writer.kinds.add("view")
    base = operand(writer, _is_buffer)
    dtype, size = base.dtype, base.size
    other = writer.pick("int8", "int16", "int32")
    total = size * numpy_dtype(dtype).itemsize
    # The bits of a float are not compared, since the sign of a zero may depend on the order of a sum.
    if dtype in INTEGERS and total % numpy_dtype(other).itemsize == 0 and total <= 4096 and writer.chance(25):
        dtype, size = other, total // numpy_dtype(other).itemsize
    columns = writer.pick(*(n for n in range(1, size + 1) if size % n == 0))
    shape = writer.pick((size,), (size // columns, columns), (size // columns, columns))
    tile = Tile(writer.name("V"), base.space, dtype, shape, storage=base.storage)
    writer.line(f'{tile} = T.view({base}, {shape}, "{dtype}")')
    writer.tiles.append(tile)


def per_thread(writer):
    writer.kinds.add("per-thread code")
    existing(writer)
    dest = _changed(writer, existing(writer, lambda tile: tile.writable))
    threads.write(writer, dest)
