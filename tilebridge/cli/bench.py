"""The `bench` commands."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

app = typer.Typer()


@app.callback(invoke_without_command=True)
def bench(
    pattern: Annotated[str, typer.Option("-k", help="Only workloads whose name matches this regular expression.")] = "",
    target: Annotated[str | None, typer.Option(help="Such as cuda:sm_90a or sim:cuda:sm_80; see `targets`.")] = None,
    tilelang: Annotated[bool, typer.Option(help="Add TileLang as a peer. It compiles slowly.")] = False,
    quick: Annotated[bool, typer.Option(help="Small sizes, to check the suite itself.")] = False,
    output: Annotated[Path | None, typer.Option(help="Save the results here as JSON, after each workload.")] = None,
) -> None:
    """Check and time the benchmark workloads beside their peers. Needs PyTorch."""
    from tilebridge.bench.suite import Settings, run_suite

    console = Console(markup=False, emoji=False, highlight=False)
    if not run_suite(Settings(pattern, target, tilelang, quick, output), console):
        raise typer.Exit(1)
