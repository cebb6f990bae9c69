"""The commands. Each imports what it needs, and a `TileError` ends one with its message and status 1."""

import enum
import sys
import warnings
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from tilebridge.cli import bench, plugins, port
from tilebridge.core.errors import TargetError, TileError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
cache = typer.Typer(no_args_is_help=True, help="Inspect or empty the cache of compiled kernels.")
app.add_typer(bench.app, name="bench")
app.add_typer(cache, name="cache")
TargetOption = Annotated[str | None, typer.Option(help="Such as cuda:sm_90a or sim:cuda:sm_80; see `targets`.")]


def console() -> Console:
    """Prints text as it is: source lines and messages have brackets that are no markup."""
    return Console(markup=False, emoji=False, highlight=False)


@app.callback()
def tilebridge() -> None:
    """A GPU kernel compiler: tile programs in, pluggable backends out."""


@app.command()
def demo(target: TargetOption = None) -> None:
    """Run example kernels on the best device present, check them, and show what the compiler chose."""
    from tilebridge.cli.demo import run_demo

    if not run_demo(target, console()):
        raise typer.Exit(1)


@app.command()
def targets() -> None:
    """List the targets, the devices present, and any plugin that is broken."""
    from tilebridge.plugins import registry
    from tilebridge.plugins.discovery import PluginWarning

    with warnings.catch_warnings(action="ignore", category=PluginWarning):
        registry.check()
    table = Table("target", "lanes", "shared KiB", "runs on", "features", box=None)
    remarks = []
    for backend in registry.backends():
        if registry.interpreter(backend):
            remarks.append(f"{backend}:TARGET runs any GPU target on the host.")
        try:
            devices = registry.devices(backend)
        except TargetError as error:
            devices = ()
            remarks.append(f"{backend}: {error.message}. {error.hint}")
        for target in dict.fromkeys([*registry.targets(backend), *(device.target for device in devices)]):
            able = [each.name for each in devices if each.target == target or target.name in each.also_runs]
            runs_on = ", ".join(dict.fromkeys(able)) or "-"
            features = " ".join(sorted(target.features))
            table.add_row(target.name, str(target.lanes), str(target.shared_bytes // 1024), runs_on, features)
    remarks += [f"The plugin {name!r} is broken: {why}" for name, why in registry.failures.items()]
    remarks += [f"The plugin {name!r} is blocked." for name in sorted(registry.blocked)]
    console().print(table)
    console().print("", *remarks, sep="\n", soft_wrap=True)


class Emit(enum.StrEnum):
    IR = "ir"
    PASSES = "passes"
    SOURCE = "source"
    ASM = "asm"
    EXPLAIN = "explain"


@app.command("compile")
def compile_kernel(
    kernel: Annotated[str, typer.Argument(metavar="FILE:KERNEL")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME=VALUE]...", help="The factory's arguments, or named sizes.")
    ] = None,
    target: TargetOption = None,
    emit: Annotated[Emit, typer.Option(help="The stage to print; `explain` says what was chosen.")] = Emit.SOURCE,
    layout: Annotated[str | None, typer.Option(help="Print where this buffer's elements are, instead.")] = None,
) -> None:
    """Compile a kernel and print the result. Needs no GPU."""
    from tilebridge.cli.sources import find_kernel
    from tilebridge.core.printer import print_program

    found = find_kernel(kernel, arguments or (), target)
    outputs = {
        Emit.IR: lambda: print_program(found.program),
        Emit.SOURCE: lambda: found.compiler.source(found.variant.target, found.variant.guards),
        Emit.PASSES: lambda: "\n".join(map(str, found.passes())),
        Emit.ASM: found.get_assembly,
        Emit.EXPLAIN: found.explain,
    }
    print(found.layout(layout) if layout else outputs[emit]().rstrip())


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGUMENT]...")] = None,
    module: Annotated[bool, typer.Option("-m", help="SCRIPT names a module, as in `run -m pytest tests`.")] = False,
    target: TargetOption = None,
) -> None:
    """Run a script written for TileLang or Triton, unedited."""
    from tilebridge.cli.run import run_script

    run_script(script, arguments or (), module, target)


@cache.command()
def info() -> None:
    """Show the folder, and what it holds."""
    from tilebridge.runtime import environment
    from tilebridge.runtime.cache import KERNEL, TUNING, entries

    found = entries()
    kernels, tunings = (sum(entry.path.endswith(kind) for entry in found) for kind in (KERNEL, TUNING))
    size = f"{sum(entry.size for entry in found) / (1 << 20):.1f} MB of {environment.cache_limit() >> 20}"
    print(f"{environment.cache_folder()}\n{kernels} kernels, {tunings} tuning results, {size}")


@cache.command()
def clear() -> None:
    """Remove the compiled kernels and tuning results. Other files in the folder stay."""
    from tilebridge.runtime.cache import clear_cache

    print(f"Removed {clear_cache()} files.")


app.command(context_settings={"ignore_unknown_options": True})(port.port)
app.command()(plugins.conformance)
app.command("new-backend")(plugins.new_backend)


def main() -> None:
    try:
        app()
    except TileError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(1)
