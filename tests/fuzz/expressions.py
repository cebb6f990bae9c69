"""Random scalar expressions. Values stay whole and small, and no product rounds, so results compare exactly.

`axes` are the variables that differ between lanes, each with its extent.
"""


def index(writer, extent, axes, tiles=()):
    """An index below `extent`: mostly an axis that fits, as in real kernels."""
    fitting = [name for name, count in axes if count == extent]
    if fitting and writer.chance(85):
        return writer.pick(*fitting)
    name, count = writer.pick(*axes) if axes and writer.chance(85) else writer.pick(*writer.blocks, *writer.counters)
    choices = [str(writer.below(extent)), f"{name} % {extent}", f"{name} // {-(-count // extent)}"]
    choices.append(f"({name} * {writer.pick(2, 3)} + 1) % {extent}")
    if count <= extent:
        choices += [f"{name} + {writer.below(extent - count + 1)}", f"{extent - 1} - {name}", name]
    if tiles and writer.chance(25):
        writer.kinds.add("gather")
        return f"(T.int32({load(writer, axes, tiles, nested=True)}) + {name}) % {extent}"
    return writer.pick(*choices)


def load(writer, axes, tiles, nested=False):
    counts = {count for _, count in axes}
    fitting = [tile for tile in tiles if counts >= set(tile.shape)]
    tile = writer.pick(*(fitting[-4:] if fitting and writer.chance(80) else tiles))
    tile.is_read = True
    if len(tile.shape) < len(axes):
        writer.kinds.add("broadcast")
    if tile.shape == tuple(count for _, count in axes) and writer.chance(85):
        return tile.at([name for name, _ in axes])
    return tile.at([index(writer, extent, axes, () if nested else tiles) for extent in tile.shape])


def condition(writer, axes, tiles):
    variables = [*axes, *axes, *writer.blocks, *writer.counters]
    (name, count), (other, _) = writer.pick(*variables), writer.pick(*variables)
    outer, _ = writer.pick(*writer.blocks, *writer.counters)
    choices = [
        lambda: f"{name} {writer.pick('<', '>=', '==', '!=')} {writer.below(count)}",
        lambda: f"{name} % {writer.pick(2, 3, 4)} == {writer.below(2)}",
        lambda: f"{name} + {outer} * {count} {writer.pick('<', '>=')} {other} + {writer.below(2 * count)}",
        lambda: f"{name} < {writer.scalar()} * {-(-count // 3)}",
        lambda: f"({condition(writer, axes, tiles)} {writer.pick('and', 'or')} {condition(writer, axes, tiles)})",
    ]
    if tiles:
        choices += [lambda: f"{load(writer, axes, tiles)} {writer.pick('>', '<=', '!=')} {writer.below(2)}"] * 2
    return writer.pick(*choices)()


def value(writer, axes, tiles, names=(), depth=2):
    """`names` are further operands."""

    def operand():
        return value(writer, axes, tiles, names, depth - 1)

    if not depth or writer.chance(25):
        if names and writer.chance(50):
            return writer.pick(*names)
        if tiles and writer.chance(85):
            return load(writer, axes, tiles)
        return f"T.int32({writer.pick(*axes, *writer.blocks, *writer.counters)[0]} % 7 - {writer.below(4)})"
    return writer.pick(
        lambda: f"({operand()} + {operand()})",
        lambda: f"({operand()} - {operand()})",
        lambda: f"({operand()} {writer.pick('+ 1', '* 2', '- 3.0', '* -1')})",
        lambda: f"({operand()} * T.clamp({operand()}, -2, 2))",
        lambda: f"T.{writer.pick('min', 'max')}({operand()}, {operand()})",
        lambda: f"T.abs({operand()})",
        lambda: f"T.{writer.dtype()}({operand()})",
        lambda: f"(T.int32({operand()}) {writer.pick('% 5', '// 2', '// -3', '% -4', '& 6', '^ 3', '>> 1')})",
        lambda: f"T.if_then_else({condition(writer, axes, tiles)}, {operand()}, {operand()})",
        lambda: f"T.if_then_else({condition(writer, axes, tiles)}, {operand()}, {writer.pick(0, -9)})",
    )()
