"""An exported kernel runs with no compiler, for any arguments, and a bad file is refused by name."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import tilebridge
from tests.runtime.kernels import add_one, scale
from tilebridge.runtime.exports import ExportError

WITHOUT_COMPILERS = """
import sys
for name in ("cuda.bindings.nvrtc", "tilebridge.core.lowering", "tilebridge.frontends.tile", "torch"):
    sys.modules[name] = None
import numpy as np, tilebridge
x = np.arange(15, dtype=np.float32).reshape(3, 5)
print(tilebridge.load(sys.argv[1])(tilebridge.to_device(x, sys.argv[2]), 2.0, 1).numpy().sum())
"""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


def test_it_runs_in_a_process_with_no_compiler(backend, tmp_path):
    scale().export(path := tmp_path / "my kernels.tile", [backend, "cuda:sm_80"])
    done = subprocess.run([sys.executable, "-c", WITHOUT_COMPILERS, path, backend], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("225.0\n", "")


def test_misaligned_overlapping_and_empty_arguments_find_a_variant(backend, tmp_path):
    torch = pytest.importorskip("torch")
    add_one.with_target(backend)().export(tmp_path / "kernel")
    kernel, x = tilebridge.load(tmp_path / "kernel"), torch.zeros(40, device=backend)
    for part in (x[:32], x[1:20], x[:0]):
        kernel(part, part)
    assert x.tolist() == [1] + [2] * 19 + [1] * 12 + [0] * 8
    with pytest.raises(tilebridge.TileError, match="'Y' has shape"):
        kernel(x, x[1:])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    add_one(8).export(path := tmp_path_factory.mktemp("exports") / "kernel", "cuda:sm_80")
    return path


def test_another_target_is_refused(exported):
    with pytest.raises(tilebridge.TileError, match="was exported for cuda:sm_80"):
        tilebridge.load(exported)(np.zeros(8, np.float32), np.zeros(8, np.float32))


def test_a_damaged_file_is_refused(exported, tmp_path):
    data, path = exported.read_bytes(), tmp_path / "damaged"
    flipped = data[:100] + bytes([data[100] ^ 1]) + data[101:]
    for content in (b"", b"text", data[: len(data) // 2], data[:-1], flipped):
        path.write_bytes(content)
        with pytest.raises(ExportError, match="cut short, damaged"):
            tilebridge.load(path)
    with pytest.raises(ExportError, match="cannot read"):
        tilebridge.load(tmp_path / "absent")


def test_a_newer_file_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("manifest.json", json.dumps({"format": 2}))
    with pytest.raises(ExportError, match=r"(?s)has format 2.*Upgrade"):
        tilebridge.load(tmp_path / "newer")
