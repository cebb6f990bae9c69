"""The state of a random program while it is written: its lines, its parameters and the tiles that hold values."""

import contextlib
import itertools
import math
from dataclasses import dataclass

from tests.fuzz.arrays import numpy_dtype

FLOATS = ("float32", "float32", "float32", "float16", "float16", "bfloat16", "float64")
INTEGERS = ("int32", "int32", "int32", "int8", "int16", "int64", "uint8")
_AWKWARD = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 31, 32, 33, 40, 48, 50, 64)


@dataclass(eq=False)
class Tile:
    """A buffer, or a box of one. `origin` has further leading axes if the box is one element thick on them."""

    name: str
    space: str
    dtype: str
    shape: tuple
    origin: tuple = ()
    writable: bool = True
    storage: str = ""
    is_read: bool = False

    def __post_init__(self):
        self.storage = self.storage or self.name

    def __str__(self):
        if not self.origin:
            return self.name
        slices = [f"{start}:{_sum(start, n)}" for start, n in zip(self.starts, self.shape, strict=True)]
        return f"{self.name}[{', '.join([*self.origin[: -len(self.shape)], *slices])}]"

    @property
    def starts(self):
        return self.origin[-len(self.shape) :] or (0,) * len(self.shape)

    @property
    def size(self):
        return math.prod(self.shape)

    def at(self, indices):
        inner = itertools.starmap(_sum, zip(self.starts, indices, strict=True))
        return f"{self.name}[{', '.join([*self.origin[: -len(self.shape)], *inner])}]"

    def part(self, starts, shape):
        origin = (*self.origin[: -len(self.shape)], *itertools.starmap(_sum, zip(self.starts, starts, strict=True)))
        return Tile(self.name, self.space, self.dtype, tuple(shape), origin, self.writable, self.storage)


def _sum(a, b):
    return " + ".join(str(term) for term in (a, b) if str(term) != "0") or "0"


class Writer:
    """`style` is "hopper" for sizes that suit wgmma and TMA, "even" for multiples of 16, or "awkward"."""

    def __init__(self, random, shared_bytes):
        self.random = random
        self.style = self.pick("awkward", "awkward", "even", "hopper", "hopper")
        self.room = shared_bytes // 3
        if self.style == "hopper":
            self.threads = self.pick(128, 128, 128, 256, 256, 384)
            self.extents = (
                self.pick(64, 64, 64, 128, 128, 192),
                self.pick(16, 32, 48, 64, 64, 128),
                self.pick(16, 32, 32, 64),
            )
        else:
            self.threads = self.pick(32, 64, 128, 128, 256, 96, 48, 160)
            self.extents = tuple(self.pick(*_AWKWARD if self.style == "awkward" else (16, 32, 48, 64)) for _ in "mnk")
        while self.extents[0] * self.extents[1] * 4 > self.room:
            self.extents = (self.extents[0], self.extents[1] // 2, self.extents[2])
        self.blocks = list(zip(("bx", "by"), self.pick((1,), (2,), (3,), (5,), (2, 2), (1, 2)), strict=False))
        self.counters = []
        """The variables of the loops around, with their extents."""
        self.tiles, self.parameters, self.sizes, self.kinds = [], [], set(), set()
        self.allocations, self.lines = [], []
        self.depth, self.has_roles, self.may_return = 0, False, False
        self._numbers = itertools.count()

    def pick(self, *choices):
        return choices[self.below(len(choices))]

    def below(self, count):
        return self.random.randint(0, count - 1)

    def chance(self, percent):
        return self.below(100) >= 100 - percent

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    @contextlib.contextmanager
    def block(self, header):
        self.line(header + ":")
        self.depth += 1
        yield
        self.depth -= 1

    def dtype(self):
        return self.pick(*FLOATS, *INTEGERS[:-1], self.pick(*INTEGERS))

    def shape(self):
        m, n, k = self.extents
        unrelated = self.pick((self.pick(1, 100, 229, 256, 515),), (self.pick(*_AWKWARD), self.pick(*_AWKWARD[:12])))
        return self.pick((m, n), (m, n), (m, n), (m, k), (n, m), (m,), (n,), (self.pick(2, 3), min(m, 8), n), unrelated)

    def scalar(self):
        """An integer parameter, from 0 to 3."""
        self.parameters.append(f"{(name := self.name('s'))}: T.int32")
        return name

    def size(self, extent, dynamic):
        self.sizes.update([extent] if dynamic else [])
        return f"n{extent}" if dynamic else str(extent)

    def dynamic(self, extent):
        """The same number, read from the length of a new tensor."""
        self.parameters.append(f'{self.name("X")}: T.Tensor(({self.size(extent, True)},), "int32")')
        return f"n{extent}"

    def allocate(self, shape, dtype, space=None, copies=1):
        """A tile that is not yet set. `copies` says how many a pipeline may keep."""
        itemsize = numpy_dtype(dtype).itemsize
        if space is None:
            space = "shared" if self.chance(35) and math.prod(shape) * itemsize <= self.room else "fragment"
        self.room -= math.prod(shape) * itemsize * copies if space == "shared" else 0
        tile = Tile(self.name(space[0].upper()), space, dtype, tuple(shape))
        self.allocations.append(f'{tile} = T.alloc_{space}({tile.shape}, "{dtype}")')
        return tile

    def tensor(self, shape, dtype, writable, common=False):
        """A box of a new tensor. If it is written, each block has its own unless it is `common`."""
        neat = self.chance(92 if self.style == "hopper" else 50)
        axes = [[] for _ in shape]
        for counter in (*self.blocks, *self.counters):
            needed = writable and not common and counter in self.blocks
            if needed or self.chance(40 if common else 80):
                if self.chance(20):
                    axes.insert(0, [counter])
                else:
                    self.pick(*axes).append(counter)
        origin, extents = [], []
        for counters, extent in zip(axes, (1,) * (len(axes) - len(shape)) + tuple(shape), strict=True):
            start, is_leading = "0", len(origin) < len(axes) - len(shape)
            for name, count in counters:
                start, extent = _sum(f"{name} * {extent}" if extent > 1 else name, start), extent * count
            if not is_leading and self.chance(35):
                start = _sum(start, self.pick(0, 0, 16) if neat else self.pick(0, 1, -1, 4, -8))
                changed = extent + (self.pick(-16, -16, 16) if neat else self.pick(-1, -3, -8, 1, 6))
                extent = changed if changed > 0 else extent
            origin.append(start)
            extents.append(extent)
        name = self.name("Y" if writable else "X") + ("_odd" if not neat and self.chance(15) else "")
        self._declare(name, extents, dtype, padding=self.pick(16, 16 if neat else 1) if self.chance(10) else 0)
        return Tile(name, "global", dtype, tuple(shape), tuple(origin), writable)

    def _declare(self, name, extents, dtype, padding):
        def listed(numbers):
            return f"({', '.join(self.size(n, dynamic and n > 1 and self.chance(60)) for n in numbers)},)"

        dynamic = self.chance(12)
        if padding and len(extents) > 1:
            strides = [math.prod([*extents[axis + 1 : -1], extents[-1] + padding]) for axis in range(len(extents) - 1)]
            self.parameters.append(f'{name}: T.StridedTensor({listed(extents)}, {listed([*strides, 1])}, "{dtype}")')
        else:
            self.parameters.append(f'{name}: T.Tensor({listed(extents)}, "{dtype}")')

    def source(self):
        header = ["import tilebridge.language as T", ""]
        header += [f'n{size} = T.dynamic("n{size}")' for size in sorted(self.sizes)]
        header += ["", "@T.prim_func", "def main(", *(f"    {parameter}," for parameter in self.parameters), "):"]
        names, grid = (", ".join(map(str, column)) for column in zip(*self.blocks, strict=True))
        header.append(f"    with T.Kernel({grid}, threads={self.threads}) as ({names}):")
        return "\n".join(header + [" " * 8 + line for line in self.allocations + self.lines]) + "\n"
