"""The state of one trace: the blocks that are open, and the statements in them. Each thread has its own.

A value that reads memory stays inline until something could change that memory. `clock` advances with every such
statement and at the start of every loop. A value that is used at a later clock than its own gets a `Let` back at the
`Moment` where Python evaluated it.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from tilebridge.core import ir
from tilebridge.core.errors import Span
from tilebridge.core.ir import walk
from tilebridge.frontends.tile.positions import here, invalid, unsupported

if TYPE_CHECKING:
    from tilebridge.frontends.tile.buffers import Tile
    from tilebridge.frontends.tile.layouts import Placement
    from tilebridge.frontends.tile.signatures import Signature

MOST_STATEMENTS = 50_000
DEEPEST_NESTING = 90


class Role(enum.Enum):
    HOST = "the function"
    KERNEL = "T.Kernel"
    BRANCH = "a device branch"
    LOOP = "a device loop"
    PARALLEL = "T.Parallel"


@dataclass(eq=False)
class Block:
    role: Role
    opened: int
    """The builder's `time` when it began."""
    items: list[ir.Stmt] = field(default_factory=list)
    late: dict[int, list[ir.Let]] = field(default_factory=dict)
    """Bindings that go before the item at each position."""
    is_open: bool = True
    ended: bool = False
    """A jump has been emitted, so whatever follows is dead."""
    follows: Block | None = None
    """For the second arm of a branch: the first."""


@dataclass(eq=False)
class Launch:
    """The `T.Kernel` being traced."""

    grid: tuple[ir.Expr, ...]
    blocks: tuple[ir.Var, ...]
    thread_extents: tuple[int, ...]
    thread: ir.Var
    band: int = 0
    touched: set[Tile] = field(default_factory=set)
    placements: dict[Tile, Placement] = field(default_factory=dict)
    safe_values: dict[Tile, ir.Expr] = field(default_factory=dict)
    """What a load outside a tensor gives, where that is not 0."""
    random: tuple[Tile, Tile] | None = None
    all_reducer: object = None
    reducers: dict[ir.Buffer, ir.Expr] = field(default_factory=dict)
    """Each with its identity."""
    sources: list[str] = field(default_factory=list)
    """For `T.call_extern`."""

    @property
    def threads(self) -> int:
        return self.thread.high + 1


Moment: TypeAlias = tuple[Block, int, int]
"""A block, a position in it, and the clock."""


class Builder:
    def __init__(self, name: str, signature: Signature) -> None:
        self.name = name
        self.signature = signature
        self.blocks = [Block(Role.HOST, 0)]
        self.kernels: list[ir.Kernel] = []
        self.scratch: list[ir.Buffer] = []
        self.launch: Launch | None = None
        self.clock = 0
        self.time = 0
        """Orders the opening of blocks, and the binding and reading of Python names."""
        self.count = 0
        self.macro_depth = 0
        self.names: list[str] = []
        """The targets of the assignment being evaluated. They name what it creates."""
        self.homes: dict[ir.Var, Block] = {}
        self.sizes: dict[ir.Var, Span | None] = {}
        """The variables in use that no statement binds, each with its first use."""
        self.containers: dict[int, tuple[object, Block]] = {}
        """The block in which each mutable Python object first got a name."""

    @property
    def block(self) -> Block:
        return self.blocks[-1]

    @property
    def moment(self) -> Moment:
        block = self.blocks[-1]
        return block, len(block.items), self.clock

    @property
    def in_parallel(self) -> bool:
        return any(block.role is Role.PARALLEL for block in self.blocks)

    def tick(self) -> int:
        self.time += 1
        return self.time

    def take_name(self, default: str) -> str:
        return self.names.pop(0) if self.names else default

    def kernel(self, what: str) -> Launch:
        if self.launch is None:
            raise invalid(f"{what} is outside T.Kernel", "Move it under `with T.Kernel(...):`.")
        return self.launch

    def collective(self, what: str) -> Launch:
        """For what the threads of a block or a warp do together."""
        if self.in_parallel:
            hint = "Move it out of the loop, or make the loop T.serial."
            raise invalid(f"{what} needs several threads together, so it cannot be inside T.Parallel", hint)
        return self.kernel(what)

    def open(self, role: Role, variables: Iterable[ir.Var] = ()) -> Block:
        if len(self.blocks) > DEEPEST_NESTING:
            raise unsupported(f"blocks nest more than {DEEPEST_NESTING} deep", "Flatten the branches or loops.")
        block = Block(role, self.tick())
        self.blocks.append(block)
        self.homes.update(dict.fromkeys(variables, block))
        self.clock += role is not Role.BRANCH
        return block

    def close(self) -> ir.Body:
        block = self.blocks.pop()
        block.is_open = False
        body: list[ir.Stmt] = []
        for position, stmt in enumerate(block.items):
            body += block.late.get(position, ())
            body.append(stmt)
        return (*body, *(() if block.ended else block.late.get(len(block.items), ())))

    def check_visible(self, values: Iterable[ir.Expr], span: Span | None) -> None:
        for value in values:
            for var in value.free:
                if (home := self.homes.get(var)) is None:
                    self.sizes.setdefault(var, span)
                elif not home.is_open:
                    hint = "To carry a value out, assign it to a variable made beforehand by T.alloc_var."
                    raise invalid(f"`{var.name}` is used after the end of {home.role.value} that defines it", hint)

    def emit(self, stmt: ir.Stmt) -> None:
        """Appends a statement. One that has no span gets the user's current position."""
        self.kernel("This statement")
        self.count += 1
        if self.count > MOST_STATEMENTS:
            hint = "Loops over lists and tuples unroll. Use `range` or T.serial for a loop on the device."
            raise unsupported(f"the program has more than {MOST_STATEMENTS} statements", hint)
        if stmt.span is None:
            stmt = dataclasses.replace(stmt, span=here())
        block = self.block
        self.check_visible(walk.expressions(stmt), stmt.span)
        for var in walk.bound(stmt):
            self.homes.setdefault(var, block)
        self.clock += not isinstance(stmt, ir.Let)
        if not block.ended:
            block.items.append(stmt)
            block.ended = isinstance(stmt, ir.Break | ir.Continue | ir.Return)

    def pin(self, value: ir.Expr, moment: Moment, name: str) -> ir.Var:
        """A variable with what `value` was at `moment`."""
        block, position, _ = moment
        if block.role is Role.HOST:
            raise unsupported("a tensor is read outside T.Kernel", "Read it in the kernel, or pass a scalar parameter.")
        var, span = ir.Var.like(name, value), here()
        self.check_visible([value], span)
        self.homes[var] = block
        block.late.setdefault(position, []).append(ir.Let(var, value, span=span))
        return var


_active: contextvars.ContextVar[Builder | None] = contextvars.ContextVar("builder", default=None)


def active() -> Builder | None:
    return _active.get()


def current() -> Builder:
    if (builder := _active.get()) is None:
        hint = "Use it in a function under @T.prim_func, or in a @tilebridge.jit function that takes tensors."
        raise invalid("no kernel is being traced, so this operation has nowhere to go", hint)
    return builder


@contextlib.contextmanager
def tracing(builder: Builder) -> Iterator[None]:
    token = _active.set(builder)
    try:
        yield
    finally:
        _active.reset(token)
