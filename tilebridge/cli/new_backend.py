"""Writes the package of a new backend: a copy of `plugins.scaffold` under its own name, with its metadata and test."""

from __future__ import annotations

import re
from importlib import resources
from pathlib import Path

from tilebridge.core.errors import ArgumentError
from tilebridge.plugins import registry
from tilebridge.plugins.vetting import RESERVED_NAMES

_PYPROJECT = """\
[build-system]
requires = ["setuptools>=69"]
build-backend = "setuptools.build_meta"

[project]
name = "tilebridge-{name}"
version = "0.1.0"
dependencies = ["tilebridge"]

[project.entry-points.tilebridge]
"backend.{name}" = "tilebridge_{name}.plugin"

[tool.setuptools]
packages = ["tilebridge_{name}"]
"""

_TEST = """\
import pytest

from tilebridge import conformance


@pytest.mark.parametrize("feature", conformance.FEATURES, ids=str)
def test_feature(feature):
    conformance.require(feature, "{name}")
"""

_README = """\
# tilebridge-{name}

A tilebridge backend for the target `{name}`. As generated it prints C, compiles it with `cc`, and runs on the host.

```sh
pip install -e .
tilebridge conformance {name}    # or: pytest
```

Replace `printer.py`, and the compile and load hooks of `plugin.py`, with those of your device.
"""


def write_backend(name: str, folder: Path | None) -> Path:
    if not re.fullmatch("[a-z]([a-z0-9_]{0,38}[a-z0-9])?", name):
        raise ArgumentError(f"{name!r} cannot name a backend", hint="Use lower-case letters, digits and underscores.")
    if name in (*RESERVED_NAMES, *registry.backends()):
        raise ArgumentError(f"the target name {name} is taken", hint="Choose another.")
    folder = folder or Path(f"tilebridge-{name}")
    texts = {"pyproject.toml": _PYPROJECT, "README.md": _README, "tests/test_conformance.py": _TEST}
    files = {path: text.format(name=name) for path, text in texts.items()}
    for module in resources.files("tilebridge.plugins.scaffold").iterdir():
        if module.name.endswith(".py"):
            files[f"tilebridge_{name}/{module.name}"] = module.read_text("utf-8").replace('"scaffold"', f'"{name}"')
    try:
        if folder.exists() and any(folder.iterdir()):
            raise ArgumentError(f"{folder} is not empty", hint="Name another with --folder.")
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, "utf-8")
    except OSError as error:
        raise ArgumentError(f"cannot write to {folder}: {error.strerror}") from None
    return folder
