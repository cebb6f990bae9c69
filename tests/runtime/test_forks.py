"""A process forked while another thread compiles can compile too."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

SCRIPT = """
import itertools, os, signal, sys, threading, time
import numpy as np
import tilebridge
from tests.runtime.kernels import add_one

def compile_and_run(size):
    x = np.ones(size, np.float32)
    add_one.with_target("cuda:sm_80")(size)
    add_one.with_target(sys.argv[1])(size)(x, x)
    assert (x == 2).all()

def keep_compiling(start):
    for size in itertools.takewhile(lambda _: not done, itertools.count(start, 2)):
        compile_and_run(size)

done = False
tilebridge.disable_cache()
threads = [threading.Thread(target=keep_compiling, args=(start,)) for start in (10, 11)]
for thread in threads:
    thread.start()
statuses = []
for turn in range(6):
    time.sleep(0.013 * turn)
    if not (child := os.fork()):
        signal.alarm(20)
        compile_and_run(5)
        os._exit(0)
    statuses.append(os.waitpid(child, 0)[1])
done = True
print(statuses)
"""


@pytest.mark.parametrize("runner", ["cpu", "sim:cuda:sm_80"])
def test_forks_among_compiling_threads(runner):
    command = [sys.executable, "-W", "ignore", "-c", SCRIPT, runner]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (result.stdout, result.stderr) == (f"{[0] * 6}\n", "")
