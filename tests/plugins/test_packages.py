"""Installs the example packages and a generated backend, each in a folder of its own, and runs their own tests."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tilebridge.cli.new_backend import write_backend
from tilebridge.core.errors import ArgumentError

EXAMPLES = Path(__file__).parents[2] / "examples" / "plugins"


def run_own_tests(source, folder):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder / "site", source], check=True)
    environment = os.environ | {"PYTHONPATH": str(folder / "site"), "POCL_CACHE_DIR": str(folder / "pocl")}
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", source / "tests"]
    result = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]
    if " passed" not in result.stdout:
        pytest.skip(result.stdout[-400:])


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["einsum", "nan-trap", "opencl"])
def test_an_example_passes_its_own_tests(name, tmp_path):
    run_own_tests(shutil.copytree(EXAMPLES / name, tmp_path / name), tmp_path)


@pytest.mark.timeout(600)
def test_a_generated_backend_passes_the_kit(tmp_path):
    run_own_tests(write_backend("acme", tmp_path / "acme"), tmp_path)


def test_the_opencl_backend_is_short_and_imports_only_the_sdk():
    text = (EXAMPLES / "opencl" / "tilebridge_opencl.py").read_text()
    imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert len(text.splitlines()) < 300
    assert {ast.unparse(node).split()[1] for node in imports if "tilebridge" in ast.unparse(node)} == {
        "tilebridge.plugins",
        "tilebridge.plugins.sdk",
    }


@pytest.mark.parametrize("name", ["cuda", "auto", "Acme", "a-b", "../up", "", 'a"b'])
def test_an_unusable_name_writes_nothing(name, tmp_path):
    with pytest.raises(ArgumentError):
        write_backend(name, tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_a_folder_with_files_is_left_alone(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(ArgumentError, match="not empty"):
        write_backend("acme", tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"
