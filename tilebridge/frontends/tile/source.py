"""A Python function's source, its annotations, and its rewritten form. The rewriting is done once for each `def`."""

from __future__ import annotations
import __future__

import ast
import contextlib
import functools
import inspect
import linecache
import sys
import tokenize
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FrameType, FunctionType

from tilebridge.core import forks
from tilebridge.core.errors import ProgramError, Span, TileError, UnsupportedError
from tilebridge.frontends.tile.builder import current
from tilebridge.frontends.tile.dtypes import dtype
from tilebridge.frontends.tile.frames import Frame
from tilebridge.frontends.tile.positions import invalid, span_of
from tilebridge.frontends.tile.rewrite import rewrite

_POSTPONED = __future__.annotations.compiler_flag


def _entries(file: str) -> Iterator[str]:
    """What was typed at the prompt, latest first, or given to `python -c`. Before 3.13, Python keeps neither."""
    if file == "<string>" and "-c" in sys.orig_argv[:-1]:
        yield sys.orig_argv[sys.orig_argv.index("-c") + 1]
    if file == "<timed exec>" and (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
        for cell in reversed(shell.history_manager.input_hist_raw):  # IPython keeps no source for a %%time cell.
            if cell.lstrip().startswith("%%time"):
                yield shell.transform_cell(cell.lstrip().partition("\n")[2])
    if file == "<stdin>" and (readline := sys.modules.get("readline")):
        entry = ""
        for position in range(readline.get_current_history_length(), 0, -1):
            line = readline.get_history_item(position) or ""
            continues = line.startswith("@") or entry.startswith((" ", "\t", ")", "]"))
            entry = f"{line}\n{entry if continues else ''}"
            yield from (entry,) if line.startswith(("@", "def ", "class ", "if ", "for ", "with ")) else ()


def _all_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _all_code(constant) if isinstance(constant, CodeType) else ()


def _typed(code: CodeType) -> list[str]:
    """The lines of the entry that compiles to this very code."""
    for entry in _entries(code.co_filename):
        with contextlib.suppress(SyntaxError, ValueError):
            if code in _all_code(compile(entry, code.co_filename, "exec", code.co_flags & _POSTPONED, True)):
                return entry.splitlines(keepends=True)
    return []


def parse(code: CodeType) -> ast.FunctionDef | None:
    """The definition, with the lines and columns that it has in its file. None if the source is not to be had."""
    linecache.checkcache(code.co_filename)
    lines = (_typed(code) or linecache.getlines(code.co_filename))[code.co_firstlineno - 1 :]
    if not lines or code.co_name == "<lambda>":
        return None
    is_nested = lines[0][0].isspace()
    prefix = "\n" * (code.co_firstlineno - 1 - is_nested) + "if True:\n" * is_nested
    try:
        with forks.PARSING:
            node = ast.parse(prefix + "".join(inspect.getblock(lines))).body[0]
    except (SyntaxError, tokenize.TokenError):
        return None
    node = node.body[0] if isinstance(node, ast.If) else node
    return node if isinstance(node, ast.FunctionDef) and node.name == code.co_name else None


def _code_within(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


@functools.lru_cache(maxsize=512)
def _translate(code: CodeType, identity: int, outer: tuple[str, ...]) -> tuple[CodeType, dict[str, Span]]:
    """The rewritten code, which takes `outer` from its closure, and the position of each parameter."""
    file = code.co_filename
    if (definition := parse(code)) is None:
        hint = "Define it with `def` in a file, a notebook or a terminal. If the file has changed, import it again."
        raise ProgramError(f"cannot read the source of {code.co_name}", Span(file, code.co_firstlineno), hint)
    args = [arg for arg in ast.walk(definition.args) if isinstance(arg, ast.arg)]
    spans = {arg.arg: span_of(file, arg.lineno, arg.end_lineno, arg.col_offset, arg.end_col_offset) for arg in args}
    spans[""] = Span(file, definition.lineno)
    with forks.PARSING:
        module = ast.parse(f"def scope({', '.join(outer)}): pass")
    scope = module.body[0]
    assert isinstance(scope, ast.FunctionDef)
    scope.body = [rewrite(definition, code.co_varnames + code.co_cellvars)]
    definition.name = "<kernel>"  # Under its own name it would hide the global of that name from itself.
    compiled = compile(module, file, "exec", code.co_flags & _POSTPONED, dont_inherit=True)
    rewritten = _code_within(_code_within(compiled))
    return rewritten.replace(co_name=code.co_name, co_qualname=code.co_qualname), spans


def _enclosing_locals(code: CodeType) -> dict[str, object]:
    """The variables of the running functions around a definition. Postponed annotations have no closure over them."""
    found: dict[str, object] = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        outer = frame.f_code
        if outer.co_filename == code.co_filename and code.co_qualname.startswith(f"{outer.co_qualname}.<locals>."):
            found = {**frame.f_locals, **found}
        frame = frame.f_back
    return {name: value for name, value in found.items() if name.isidentifier()}


class Source:
    """Must be made while the function is being decorated, when its enclosing scopes still exist."""

    def __init__(self, function: Callable[..., object]) -> None:
        function = inspect.unwrap(function)
        if not isinstance(function, FunctionType):
            raise invalid(f"expected a Python function, not {function!r}", "Put the decorator directly on a `def`.")
        self.function = function
        self.name = function.__name__
        self.signature = inspect.signature(function)
        code = function.__code__
        linecache.lazycache(code.co_filename, function.__globals__)
        postponed = code.co_flags & _POSTPONED or any(
            isinstance(annotation, str) for annotation in function.__annotations__.values()
        )
        self.enclosing = _enclosing_locals(code) if postponed else {}
        self.cells = {name: CellType(value) for name, value in self.enclosing.items()}
        self.cells.update(zip(code.co_freevars, function.__closure__ or (), strict=True))

    @functools.cached_property
    def _translation(self) -> tuple[CodeType, dict[str, Span]]:
        code = self.function.__code__
        try:
            with forks.PARSING:
                return _translate(code, id(code), tuple(self.cells))
        except RecursionError:
            hint = "Break the longest expression or `elif` chain into several statements."
            span = Span(code.co_filename, code.co_firstlineno)
            raise UnsupportedError(f"the source of {self.name} nests too deeply", span, hint) from None

    def span(self, parameter: str = "") -> Span:
        return self._translation[1][parameter]

    def annotated_in_body(self) -> set[str]:
        """The parameters with no annotation in the signature that a statement such as `A: T.Tensor(...)` names."""
        bare = self.signature.parameters.keys() - self.function.__annotations__.keys()
        definition = parse(self.function.__code__) if bare else None
        statements = definition.body if definition else []
        return bare & {ast.unparse(node.target) for node in statements if isinstance(node, ast.AnnAssign)}

    def annotation(self, parameter: str) -> object:
        annotation = self.function.__annotations__.get(parameter)
        if not isinstance(annotation, str) or isinstance(annotation, dtype):
            return annotation
        try:
            return eval(annotation, {**self.function.__globals__, **self.enclosing})
        except TileError as error:
            error.span = self.span(parameter)
            raise
        except Exception as error:
            hint = (
                "Under `from __future__ import annotations`, it sees the globals and the running functions around it."
            )
            message = f"cannot evaluate the annotation of {parameter}: {error}"
            raise ProgramError(message, self.span(parameter), hint) from error

    def run(self, arguments: Mapping[str, object], is_macro: bool) -> object:
        """Traces the body. There is an argument for each parameter."""
        code = self._translation[0]
        closure = tuple(self.cells[name] for name in code.co_freevars)
        frame = Frame(current(), is_macro)
        frame.naming()
        bound = [frame.bind(name, arguments[name]) for name in self.signature.parameters]
        return FunctionType(code, self.function.__globals__, closure=closure)(frame, *bound)
