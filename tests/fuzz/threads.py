"""Random per-thread code. Within one statement, and within a loop that diverges, no thread uses another's results."""

import math

from tests.fuzz import expressions


def write(writer, dest):
    """Some statements on each thread, which may change `dest`, and whose last value goes to a tensor."""
    thread, own = writer.name("t"), writer.name("x")
    axes = [(thread, writer.threads)]
    writer.line(f"{thread} = T.get_thread_binding()")
    dtype = writer.pick("float32", "int32")
    writer.line(f'{own} = T.alloc_var("{dtype}", {expressions.value(writer, axes, writer.tiles, depth=1)})')
    for _ in range(writer.pick(1, 2, 3)):
        writer.pick(_strided, _guarded, _guarded, _exchange, _local, _divergent_loop, _atomic)(writer, dest, axes, own)
    writer.line(f"{writer.tensor((writer.threads,), dtype, writable=True).at([thread])} = {own}")


def element(tile, number):
    weights = [math.prod(tile.shape[axis + 1 :]) for axis in range(len(tile.shape))]
    return tile.at([f"{number} // {weight} % {extent}" for weight, extent in zip(weights, tile.shape, strict=True)])


def _others(writer, dest):
    return [tile for tile in writer.tiles if tile.storage != dest.storage]


def _strided(writer, dest, axes, own):
    """The threads deal out the first elements of the tile among themselves."""
    ((thread, count),), place = axes, writer.name("e")
    size = min(dest.size, 3 * count + 5)
    with writer.block(f"for {place} in T.serial({thread}, {size}, {count})"):
        own_element = element(dest, place)
        value = expressions.value(writer, [(place, size)], _others(writer, dest), [own, own_element], depth=1)
        writer.line(f"{own_element} = {value}")


def _guarded(writer, dest, axes, own):
    """Some threads write an element each, and then read their neighbours'."""
    ((thread, count),) = axes
    size = writer.pick(min(dest.size, count), writer.below(min(dest.size, count)) + 1, 1)
    grouped = writer.chance(20)
    with writer.block(f"with T.thread_group(0, {size})" if grouped else f"if {thread} < {size}"):
        value = expressions.value(writer, [(thread, size)], _others(writer, dest), [own], depth=1)
        writer.line(f"{element(dest, thread)} = {value}")
        if writer.chance(60):
            writer.line(f"{own} += {element(dest, f'({size - 1} - {thread})')}")
    if writer.chance(20):
        writer.line("T.sync_threads()")
    if writer.chance(50):
        writer.line(f"{own} -= {expressions.load(writer, axes, writer.tiles)}")


def _exchange(writer, dest, axes, own):
    if writer.threads % 32 or writer.chance(30):
        writer.line(f"{own} = T.warp_reduce_{writer.pick('sum', 'max', 'min')}({own})")
    else:
        width = writer.pick(32, 32, 16, 8)
        writer.line(
            f"{own} += T.shfl_{writer.pick('xor', 'up', 'down', 'sync')}({own}, {writer.below(width)}, {width})"
        )


def _local(writer, dest, axes, own):
    """Runs of a tensor go through each thread's own array."""
    ((thread, count),), array, step = axes, writer.name("L"), writer.name("e")
    width, dtype = writer.pick(2, 4, 8, 3), writer.dtype()
    source, result = (writer.tensor((count * width,), dtype, writable) for writable in (False, True))
    writer.line(f'{array} = T.alloc_local(({width},), "{dtype}")')
    at = [f"{thread} * {width} + {step}"]
    with writer.block(f"for {step} in T.{writer.pick('vectorized', 'vectorized', 'serial')}({width})"):
        writer.line(f"{array}[{step}] = {source.at(at)}")
    writer.line(f"{own} += {array}[{writer.pick(0, f'{thread} % {width}')}]")
    with writer.block(f"for {step} in T.{writer.pick('vectorized', 'vectorized', 'unroll')}({width})"):
        value = expressions.value(writer, [*axes, (step, width)], writer.tiles, [own, f"{array}[{step}]"], depth=1)
        writer.line(f"{result.at(at)} = {value}")


def _divergent_loop(writer, dest, axes, own):
    step = writer.name("e")
    with writer.block(f"for {step} in T.serial({axes[0][0]} % {writer.pick(2, 3, 5)})"):
        if writer.chance(40):
            with writer.block(f"if {expressions.condition(writer, [*axes, (step, 4)], writer.tiles)}"):
                writer.line(writer.pick("break", "continue"))
        writer.line(f"{own} += {expressions.value(writer, [*axes, (step, 4)], writer.tiles, depth=1)}")


def _atomic(writer, dest, axes, own):
    writer.kinds.add("atomic")
    size = writer.pick(1, 5, writer.threads)
    total = writer.tensor((size,), writer.pick("int32", "float32"), writable=True, common=True)
    place = total.at([expressions.index(writer, size, axes, writer.tiles)])
    with writer.block(f"if {expressions.condition(writer, axes, writer.tiles)}"):
        writer.line(f"T.atomic_{writer.pick('add', 'add', 'max')}({place}, {own})")
