"""The `bench` commands: run the suite, report on runs, and compare two."""

import math
import os
import shutil
import time
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from tilebridge.core.errors import ArgumentError, TargetError

app = typer.Typer()
Pattern = Annotated[str, typer.Option("-k", help="Only workloads whose name matches this regular expression.")]


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def _peak(text: str) -> tuple[str, float]:
    from tilebridge.core.ir.dtypes import DTYPES

    name, _, value = text.partition("=")
    try:
        if name in ("bytes", *DTYPES) and 0 < float(value) < math.inf:
            return name, float(value)
    except ValueError:
        pass
    raise ArgumentError(f"{text!r} is no peak", hint="Write bytes=3.35e12, or a dtype's FLOP/s as bfloat16=989e12.")


def _source(text: str) -> str:
    if text.endswith(".py") and not os.path.isfile(text):
        raise ArgumentError(f"there is no file {text}")
    return os.path.abspath(text) if text.endswith(".py") else text


@app.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    pattern: Pattern = "",
    target: Annotated[list[str] | None, typer.Option(help="May be repeated. By default, every device present.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Small sizes, to check results and not speed.")] = False,
    workloads: Annotated[
        list[str] | None, typer.Option(help="A Python file or module whose workloads replace the installed ones.")
    ] = None,
    language: Annotated[list[str] | None, typer.Option(help="Run only our `tile` or our `triton` source.")] = None,
    tilelang: Annotated[bool | None, typer.Option(help="TileLang as a peer. By default, where installed.")] = None,
    tilelang_python: Annotated[str | None, typer.Option(help="The Python of an environment with TileLang.")] = None,
    time_compiles: Annotated[
        bool, typer.Option("--time-compiles", help="Time compilations even for a target with no device.")
    ] = False,
    peak: Annotated[list[str] | None, typer.Option(help="A roofline figure: bytes=3.35e12, bfloat16=989e12.")] = None,
    scheduler: Annotated[str | None, typer.Option(help="The address of a Dask scheduler to run on.")] = None,
    timeout: Annotated[float, typer.Option(min=0.1, max=1e5, help="Seconds for each step of a workload.")] = 45,
    output: Annotated[Path | None, typer.Option(help="The JSON file. By default, a new one in .benchmarks/.")] = None,
) -> None:
    """Check and time the benchmark workloads beside their peers. Needs PyTorch."""
    if context.invoked_subcommand:
        return
    from tilebridge.bench import results, tables
    from tilebridge.bench.settings import Settings
    from tilebridge.bench.suite import run_suite

    if tilelang_python and not shutil.which(tilelang_python):
        raise ArgumentError(f"{tilelang_python} is no program", hint="Name the environment's bin/python.")
    output = output or Path(".benchmarks", f"tilebridge-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json")
    settings = Settings(
        pattern=pattern,
        targets=target or (),
        quick=quick,
        files=[_source(each) for each in workloads or ()],
        languages=language or Settings.languages,
        tilelang=tilelang,
        tilelang_python=tilelang_python,
        time_compiles=time_compiles,
        peaks=dict(map(_peak, peak or ())),
        output=output,
        scheduler=scheduler,
        timeout=timeout,
    )
    console = _console()
    found = run_suite(settings, console)
    for run in results.runs([found]):
        console.print(f"\n{run.label}", soft_wrap=True)
        tables.show(tables.grid(run.results), console)
    console.print(f"\nSaved to {output}", soft_wrap=True)
    if any(result.failures for result in found):
        raise typer.Exit(1)


@app.command()
def report(
    files: Annotated[list[Path], typer.Argument(help="Results of `tilebridge bench`, from any machines.")],
    output: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", help="A page (.html), tables (.md) or the plot (.svg, .png). May be repeated."),
    ] = None,
    pattern: Pattern = "",
) -> None:
    """Merge runs into one self-contained page, by default report.html."""
    from tilebridge.bench import results, tables
    from tilebridge.bench.suite import matcher

    wanted, outputs = matcher(pattern), output or [Path("report.html")]
    if unknown := [path for path in outputs if path.suffix.lower() not in (".html", ".md", ".svg", ".png")]:
        raise ArgumentError(f"{unknown[0]} does not end in .html, .md, .svg or .png")
    runs = results.runs([[each for each in results.load(file) if wanted.search(each.name)] for file in files])
    if not runs:
        raise ArgumentError(f"no result matches {pattern!r}")
    for path in outputs:
        kind = path.suffix.lower()[1:]
        if kind == "md":
            data = tables.markdown(runs).encode(errors="replace")
        else:
            try:
                from tilebridge.bench import page, plots
            except ImportError as error:
                raise TargetError(str(error), hint="Install it: pip install 'tilebridge[bench]'.") from None
            if kind == "html":
                data = page.page(runs).encode(errors="replace")
            elif figure := plots.ratio_bars(runs):
                data = plots.encode(figure, kind)
            else:
                raise ArgumentError("there is nothing to plot: no workload was timed beside a peer")
        results.write(path, data)
        _console().print(f"Wrote {path}", soft_wrap=True)


@app.command()
def compare(
    old: Path,
    new: Path,
    threshold: Annotated[float, typer.Option(min=0, help="The percent allowed beyond the noise of both runs.")] = 3,
) -> None:
    """Compare two runs, and exit with status 1 on a regression."""
    from tilebridge.bench import results, tables
    from tilebridge.bench.compare import REGRESSIONS, changes, grid

    found, console = changes(results.load(old), results.load(new), threshold / 100), _console()
    tables.show(grid(found), console)
    count = sum(each.verdict in REGRESSIONS for each in found)
    compared = sum(each.verdict in REGRESSIONS or bool(each.old and each.new) for each in found)
    others = [(sum(each.verdict == verdict for each in found), verdict) for verdict in ("noisy", "not run", "new")]
    console.print(f"\nRegressions: {count} of {compared}", *(f"{n} {verdict}" for n, verdict in others if n), sep="; ")
    if count:
        raise typer.Exit(1)
