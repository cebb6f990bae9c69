"""Compiled kernels as files that run where no compiler is installed.

A file is a zip archive. `manifest.json` has the format's number, the kernel's `Interface`, and each variant's target
and guards; member `N.variant` is the Nth variant's encoded `Artifact`. Every later release must read this format, so
a field added to any stored record needs a default.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilebridge.core.errors import ArgumentError, ResourceError, TargetError, TileError, UnsupportedError
from tilebridge.core.ir import Guards, SizeFacts
from tilebridge.core.ir.program import LARGEST_SIZE
from tilebridge.core.target import Target
from tilebridge.plugins.devices import Device
from tilebridge.runtime import destinations, records
from tilebridge.runtime.artifacts import Artifact
from tilebridge.runtime.cache import publish
from tilebridge.runtime.destinations import Destination
from tilebridge.runtime.kernel import JITKernel, Kernel
from tilebridge.runtime.signature import Interface, Signature
from tilebridge.runtime.variants import Variant

FORMAT = 1
_MANIFEST = "manifest.json"
_LARGEST_CONTENT = 1 << 30


class ExportError(TileError):
    """A file holds no kernel that this release can run."""


@dataclass(frozen=True)
class _Stored:
    target: str
    guards: Guards
    artifact: Artifact


def _fallbacks(signature: Signature) -> list[Guards]:
    """For aligned and separate tensors of any ordinary size, and for any arguments at all."""
    count = len(signature.sizes)
    tensors = frozenset(param.slot for param in signature.inputs if param.extents)
    return [Guards((SizeFacts(0),) * count), Guards((SizeFacts(0, LARGEST_SIZE),) * count, tensors, True)]


def _variants(kernel: JITKernel, target: Target) -> Iterator[_Stored]:
    """The most particular first."""
    wanted = dict.fromkeys([*kernel.guards_seen, Guards(kernel.signature.likely_facts)])
    for guards in wanted:
        yield _Stored(target.name, guards, kernel.compiler.build(target, guards, target))
    for guards in _fallbacks(kernel.signature):
        # Explicit bulk copies, for one, have no form for misaligned tensors.
        with contextlib.suppress(UnsupportedError, ResourceError):
            if guards not in wanted:
                yield _Stored(target.name, guards, kernel.compiler.build(target, guards, target))


def export(kernel: JITKernel, path: str | os.PathLike[str], targets: str | Sequence[str] | None) -> None:
    names = [targets] if isinstance(targets, str) else targets or [kernel.variant.destination.name]
    chosen = dict.fromkeys(destinations.resolve(name).target for name in names)
    stored = [each for target in chosen for each in _variants(kernel, target)]
    contents = records.encode([kernel.signature.interface, [[each.target, each.guards] for each in stored]])
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MANIFEST, json.dumps({"format": FORMAT, "kernel": json.loads(contents)}))
        for position, each in enumerate(stored):
            archive.writestr(f"{position}.variant", each.artifact.encode())
    try:
        publish(os.fspath(path), data.getvalue(), 0o666)
    except OSError as error:
        raise ExportError(f"cannot write {os.fspath(path)}: {error.strerror}") from error


def _covers(assumed: Guards, known: Guards) -> bool:
    sizes = zip(assumed.sizes, known.sizes, strict=True)
    return (
        known.misaligned <= assumed.misaligned
        and known.overlapping <= assumed.overlapping
        and all(a.low <= k.low and k.high <= a.high and k.divisor % a.divisor == 0 for a, k in sizes)
    )


class LoadedKernel(Kernel):
    """Runs the stored variant that suits the arguments and their device."""

    def __init__(self, interface: Interface, stored: Sequence[_Stored], digest: str) -> None:
        self._stored, self._digest = stored, digest
        self.targets = list(dict.fromkeys(each.target for each in stored))
        has_tensors = any(param.extents and param.slot not in interface.outputs for param in interface.parameters)
        super().__init__(Signature(interface), destinations.OF_ARGUMENTS if has_tensors else self._backend())

    def _backend(self) -> str:
        present = (device.target for device in destinations.present() if device.target.name in self.targets)
        return next((target.name for target in present), self.targets[0])

    @property
    def digest(self) -> str:
        return self._digest

    def _variant(self, destination: Destination, guards: Guards, device: Device | None) -> Variant:
        name = self.signature.name
        usable = [each for each in self._stored if each.target == destination.name]
        if not usable:
            message = f"{name} was exported for {', '.join(self.targets)}, and the arguments need {destination.name}"
            raise TargetError(message, hint="Export it again with that among its targets.")
        found = next((each for each in usable if _covers(each.guards, guards)), None)
        if found is None:
            hint = "Pass aligned, separate tensors, or call the kernel with such arguments before exporting it."
            raise ArgumentError(f"no exported variant of {name} takes these arguments", hint=hint)
        variant = Variant(None, self.signature, destination, found.guards, device)
        variant.adopt(found.artifact)
        return variant


def load(path: str | os.PathLike[str]) -> LoadedKernel:
    """The kernel that `export` wrote. The file holds machine code, so load only what you would run."""
    name = os.fspath(path)
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ExportError(f"cannot read {name}: {error.strerror}") from error
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > _LARGEST_CONTENT:
                raise ExportError(f"{name} unpacks to more than {_LARGEST_CONTENT >> 20} MB")
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] > FORMAT:
                message = f"{name} has format {manifest['format']}, and this release reads up to {FORMAT}"
                raise ExportError(message, hint="Upgrade tilebridge.")
            interface, variants = records.decode(json.dumps(manifest["kernel"]))
            stored = [
                _Stored(target, guards, Artifact.decode(archive.read(f"{position}.variant")))
                for position, (target, guards) in enumerate(variants)
            ]
        return LoadedKernel(interface, stored, hashlib.sha256(data).hexdigest())
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise ExportError(
            f"{name} is cut short, damaged, or not an exported kernel", hint="Export it again."
        ) from error
