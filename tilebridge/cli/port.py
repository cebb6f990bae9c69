"""`tilebridge port`."""

from pathlib import Path
from typing import Annotated

import typer

from tilebridge.core.errors import ArgumentError, TileError


def port(
    source: Annotated[str, typer.Argument(metavar="FILE[:KERNEL]")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ARGUMENT]...", help="The script's, or with --grid the kernel's: x=fp32[4096] n=4096."),
    ] = None,
    grid: Annotated[
        str | None, typer.Option(help="Such as 4 or 8,2. Launches KERNEL once, and runs no script.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default FILE_tile.py.")] = None,
    force: Annotated[bool, typer.Option(help="Overwrite the output.")] = False,
    target: Annotated[str | None, typer.Option(help="Where to run the original and the port.")] = None,
) -> None:
    """Rewrite Triton kernels as tile source, and check each against its original on the inputs of one launch."""
    from tilebridge.cli.run import run_script
    from tilebridge.cli.sources import _import, _split
    from tilebridge.frontends.triton.porting import checks, modules, recording

    file, colon, name = source.rpartition(":")
    file, name = (file, name) if colon and name.isidentifier() else (source, "")
    output = output or Path(file).with_name(f"{Path(file).stem}_tile.py")
    if output.resolve() == Path(file).resolve():
        raise ArgumentError(f"{output} is the source itself", hint="Name another file with --output.")
    if output.exists() and not force:
        raise ArgumentError(f"{output} exists", hint="Name another file with --output, or replace a port with --force.")
    if grid and not name:
        raise ArgumentError("--grid needs a kernel", hint="Write FILE:KERNEL.")
    with recording.recorded(name) as records:
        if grid:
            if name not in (defined := _import(Path(file))):
                raise ArgumentError(f"{file} defines no {name}")
            recording.launch(defined[name], grid, *_split(arguments or ()), target)
        else:
            try:
                run_script(file, arguments or (), False, target)
            except SystemExit as ending:
                if ending.code:
                    raise
    if not records:
        hint = "Give its arguments instead, as in: FILE:KERNEL --grid 4 x=fp32[4096] n=4096 BLOCK=1024"
        raise ArgumentError(f"{file} launched no Triton kernel{name and ' called '}{name}", hint=hint)
    ports = []
    for record in records.values():
        try:
            made = modules.port_of(record)
            typer.echo(f"{made.name}: {checks.check(made, record)}")
            if record.others:
                typer.echo(f"  It is the last of {len(record.others) + 1} settings launched. --grid ports any other.")
            ports.append(made)
        except TileError as error:
            typer.echo(f"{record.name} is not ported. {type(error).__name__}: {error}", err=True)
    if ports:
        try:
            with output.open("w" if force else "x", encoding="utf-8") as written:
                written.write(modules.module_text(ports, Path(file).name))
        except OSError as error:
            raise ArgumentError(f"{output} cannot be written: {error.strerror}") from None
        typer.echo(f"Wrote {output}.")
    if len(ports) < len(records):
        raise typer.Exit(1)
