"""The commands for those who write a backend."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from tilebridge.core.errors import ArgumentError

_COLOURS = {"native": "green", "emulated": "cyan", "refused": "yellow", "wrong": "red", "skipped": "yellow"}


def conformance(
    target: Annotated[str, typer.Argument(metavar="TARGET", help="Such as cpu or sim:hip:gfx942; see `targets`.")],
    only: Annotated[str, typer.Option("-k", help="Only the features whose name has this text.")] = "",
) -> None:
    """Run the conformance kit, and print each feature as native, emulated, refused or wrong."""
    from tilebridge import conformance as kit

    features = [feature for feature in kit.FEATURES if only in feature.name]
    if not features:
        raise ArgumentError(f"no feature has {only!r} in its name")
    kit.device_for(target)
    outcomes = []
    for feature in features:
        # The name comes first, so that it shows where a device hangs or a driver crashes.
        typer.echo(f"{feature.name:44}", nl=False)
        outcomes.append(outcome := kit.check(feature, target))
        verdict = typer.style(f"{outcome.verdict:9}", fg=_COLOURS[outcome.verdict])
        typer.echo(verdict + outcome.detail.partition("\n")[0])
    failures = [outcome for outcome in outcomes if outcome.fails]
    # One fault in a printer fails many features in the same words.
    for outcome in {each.detail.partition("\n")[0]: each for each in reversed(failures)}.values():
        typer.echo(f"\n{outcome}")
    counts = [f"{sum(each.verdict == verdict for each in outcomes)} {verdict}" for verdict in kit.Verdict]
    typer.echo(f"\n{target} {'fails' if failures else 'passes'}: {', '.join(counts)}")
    raise typer.Exit(1 if failures else 0)


def new_backend(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name of its target.")],
    folder: Annotated[Path | None, typer.Option(help="Where to write it; tilebridge-NAME by default.")] = None,
) -> None:
    """Write an installable backend that passes the conformance kit, as a start for your own."""
    from tilebridge.cli.new_backend import write_backend

    written = shlex.quote(str(write_backend(name, folder).absolute()))
    typer.echo(f"Wrote the package. Next:\n  pip install -e {written}\n  tilebridge conformance {name}")
