"""Times one compilation, from source to binary, in a fresh process with empty caches. Imports are counted apart."""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time

from tilebridge.bench.workload import OURS, Config


def cold_compile(contender: str, kernel: str, arguments: Config, target: str) -> tuple[float, float]:
    """The seconds of the compilation, and of the imports."""
    with tempfile.TemporaryDirectory() as folder:
        empty = {"TILEBRIDGE_CACHE_DIR": folder, "TILELANG_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-m", __name__, json.dumps([contender, kernel, arguments, target])]
        result = subprocess.run(command, env=os.environ | empty, capture_output=True, text=True, timeout=120)
    if result.returncode:
        raise RuntimeError(result.stderr[-2000:])
    compiling, importing = map(float, result.stdout.split()[-2:])
    return compiling, importing


def _main(contender: str, kernel: str, arguments: Config, target: str) -> None:
    start = time.perf_counter()
    from tilebridge.bench import languages
    from tilebridge.plugins import registry

    languages.kernels(contender)
    if contender == OURS:
        for module in ("ml_dtypes", "tilebridge.core.lowering", "tilebridge.core.printer"):
            importlib.import_module(module)
        machine = registry.machine(registry.target(target))
        registry.hook.tilebridge_toolchain(target=machine.target)
    imported = time.perf_counter()
    languages.trace(contender, kernel, arguments, target)()
    print(f"\n{time.perf_counter() - imported} {imported - start}")


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
