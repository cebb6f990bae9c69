"""Checks many random programs: `python -m tests.fuzz --help`. A number decides all about a program."""

import argparse
import collections
import contextlib
import functools
import multiprocessing
import os
import random
import time
from dataclasses import dataclass
from unittest import mock

import tilebridge
from tests.fuzz import harness, programs
from tests.fuzz.arrays import Undefined
from tests.mirrors import run_with_torch
from tilebridge.core.options import Options

_PATIENCE = 120
"""In seconds. A program that takes longer has hung, or has ended its process."""


@dataclass
class Outcome:
    number: int
    target: str
    kinds: frozenset
    fault: str | None = None
    details: str = ""


def check(source, number, target):
    """`harness:hip:ARCH` runs the code that the HIP backend emits, compiled for the host."""
    if target.startswith(("hip", "harness:")):
        from tests.backends.hip import harness as amd

        installed = amd.installed() if target.startswith("harness:") else contextlib.nullcontext()
        with installed, mock.patch.dict(os.environ, TILEBRIDGE_TARGET=target.removeprefix("harness:")):
            return harness.check(source, target.removeprefix("harness:"), amd.run)
    options = {"run": run_with_torch} if target.startswith("cuda") else {}
    options["options"] = Options(warp_specialize=number % 11 != 1, bulk_copies=number % 13 != 2)
    return harness.check(source, target, seed=number if number % 4 == 0 else 0, **options)


def attempt(number, targets):
    """Draws programs until one has a single right answer, and checks that one."""
    target, choices = targets[number % len(targets)], random.Random(number)
    while True:
        program = programs.generate(choices, harness.shared_bytes(target.removeprefix("harness:")))
        try:
            notes = " ".join(note.text for note in check(program.source, number, target).variant.notes)
        except Undefined:
            continue
        except Exception as error:
            return Outcome(number, target, program.kinds, harness.signature(error), str(error)), program.source
        reached = {"wgmma with TMA"} if "wgmma m64" in notes and "by the producer" in notes else set()
        return Outcome(number, target, program.kinds | reached), program.source


def show(number, targets, reduce):
    outcome, source = attempt(number, targets)

    def fails(candidate):
        try:
            check(candidate, number, outcome.target)
        except Exception as error:
            if harness.signature(error) == outcome.fault:
                outcome.details = str(error)
                return True
        return False

    source = harness.reduced(source, fails) if outcome.fault and reduce else source
    print(f"{source}\nprogram {number} on {outcome.target}: {outcome.fault or 'right'}\n{outcome.details}")
    return bool(outcome.fault)


def report(outcomes, seconds):
    faults = collections.defaultdict(list)
    for outcome in outcomes:
        if outcome.fault:
            faults[outcome.fault].append(outcome)
    print(f"{len(outcomes)} programs in {seconds:.0f} s, {sum(map(len, faults.values()))} failed")
    for target, count in collections.Counter(outcome.target for outcome in outcomes).items():
        mix = collections.Counter(kind for outcome in outcomes if outcome.target == target for kind in outcome.kinds)
        print(f"{target}, {count} programs:", ", ".join(f"{kind} {n / count:.0%}" for kind, n in mix.most_common()))
    for fault, cases in faults.items():
        print(f"{fault}: programs {' '.join(str(case.number) for case in cases[:20])}")
        for case in cases[:5]:
            print(f"    {case.number} on {case.target}: {case.details.partition(chr(10))[0][:200]}")
    return bool(faults) or not outcomes


def collect(results, numbers, targets, deadline, patience=_PATIENCE):
    """The outcomes that come by the deadline, and a failure for each program that is overdue."""
    outcomes, times, last = {}, {}, time.monotonic()
    with contextlib.suppress(multiprocessing.TimeoutError, KeyboardInterrupt):
        while len(outcomes) < len(numbers) and (left := deadline - time.monotonic()) > 0:
            outcome, _ = results.next(min(left, patience))
            outcomes[outcome.number], times[outcome.number] = outcome, (last := time.monotonic())
    # Programs start in order, so each had started when a later one ended.
    overdue = time.monotonic() - patience
    missing = [number for number in numbers if number not in outcomes]
    started = max((number for number, ended in times.items() if ended <= overdue), default=-1)
    lost = [number for number in missing if number < started] or missing[: int(last <= overdue)]
    if running := [number for number in missing if number < max(outcomes, default=-1) and number not in lost]:
        print(f"still running at the time limit: {' '.join(map(str, running))}")
    return [*outcomes.values(), *(Outcome(n, targets[n % len(targets)], frozenset(), "hang or crash") for n in lost)]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--target", nargs="+", default=["sim:cuda:sm_90a"], help="several take turns")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first program")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop early after this long")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--show", type=int, nargs="+", metavar="NUMBER", help="print and check these programs")
    parser.add_argument("--reduce", action="store_true", help="with --show: cut each down first")
    options = parser.parse_args()
    tilebridge.disable_cache()
    if options.show:
        return max(show(number, options.target, options.reduce) for number in options.show)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    start, numbers = time.monotonic(), range(options.first, options.first + options.count)
    with multiprocessing.get_context("spawn").Pool(options.jobs, tilebridge.disable_cache) as pool:
        results = pool.imap_unordered(functools.partial(attempt, targets=options.target), numbers)
        outcomes = collect(results, numbers, options.target, start + options.seconds)
    return report(outcomes, time.monotonic() - start)
