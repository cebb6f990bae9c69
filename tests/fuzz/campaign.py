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
from tests.conftest import _run_on_gpu
from tests.fuzz import harness, programs
from tests.fuzz.arrays import Undefined
from tilebridge.core.options import Options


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
    options = {"run": _run_on_gpu} if target.startswith("cuda") else {}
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
        return Outcome(number, target, program.kinds | reached), None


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

    source = harness.reduced(source, fails) if source and reduce else source
    print(f"{source or ''}\nprogram {number} on {outcome.target}: {outcome.fault or 'right'}\n{outcome.details}")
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
    numbers = {outcome.number for outcome in outcomes}
    if unfinished := sorted(set(range(min(numbers, default=0), max(numbers, default=0))) - numbers):
        print(f"still running at the time limit: {' '.join(map(str, unfinished))}")
    return bool(faults) or not outcomes


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--target", nargs="+", default=["sim:cuda:sm_90a"], help="several take turns")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first program")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop early after this long")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--show", type=int, nargs="+", metavar="NUMBER", help="print these programs if they fail")
    parser.add_argument("--reduce", action="store_true", help="with --show: cut each down first")
    options = parser.parse_args()
    tilebridge.disable_cache()
    if options.show:
        return max(show(number, options.target, options.reduce) for number in options.show)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    start, outcomes = time.monotonic(), []
    with multiprocessing.get_context("spawn").Pool(options.jobs, tilebridge.disable_cache) as pool:
        numbers = range(options.first, options.first + options.count)
        results = pool.imap_unordered(functools.partial(attempt, targets=options.target), numbers)
        with contextlib.suppress(multiprocessing.TimeoutError, KeyboardInterrupt):
            while len(outcomes) < options.count and (left := start + options.seconds - time.monotonic()) > 0:
                outcomes.append(results.next(min(left, 3600))[0])
    return report(outcomes, time.monotonic() - start)
