"""Times the simulator, with its checks on: `python -m tests.backends.sim.speed`. Lowering is not counted."""

import time

import tilebridge
from examples import elementwise, gemm

CASES = {
    "256 x 256 x 256 GEMM": lambda: gemm.case(256, 256, 256),
    "256 x 256 x 2560 GEMM": lambda: gemm.case(256, 256, 2560),
    "256 x 2560 x 256 GEMM": lambda: gemm.case(256, 2560, 256),
    "1,000,000 elements": lambda: elementwise.case(1_000_000),
    "10,000,000 elements": lambda: elementwise.case(10_000_000),
}


def seconds(case):
    kernel, inputs, _, _ = case()
    kernel = tilebridge.compile(kernel.program, target="sim:cuda:sm_90a")
    times = []
    for _ in range(3):
        start = time.process_time()
        kernel(*inputs)
        times.append(time.process_time() - start)
    return min(times)


if __name__ == "__main__":
    for name, case in CASES.items():
        print(f"{name:24} {seconds(case):6.3f} s", flush=True)
