"""Runs a feature's case, judges what came of it, and writes a script that repeats a failure."""

from __future__ import annotations

import enum
import importlib
import importlib.util
import inspect
import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tilebridge.conformance.catalogue import Feature
from tilebridge.core.errors import ResourceError, UnsupportedError
from tilebridge.plugins import registry
from tilebridge.plugins.devices import Device
from tilebridge.runtime import destinations


class Verdict(enum.StrEnum):
    NATIVE = "native"
    EMULATED = "emulated"
    """Right, by one of the core's fallbacks."""
    REFUSED = "refused"
    """An `UnsupportedError` or a `ResourceError`."""
    WRONG = "wrong"
    """A wrong value, or any other error."""
    SKIPPED = "skipped"
    """Triton is not installed."""


@dataclass(frozen=True)
class Outcome:
    feature: Feature
    verdict: Verdict
    detail: str = ""
    reproducer: str = ""
    """A script that fails in the same way."""

    @property
    def fails(self) -> bool:
        return self.verdict is Verdict.WRONG or (self.verdict is Verdict.REFUSED and self.feature.required)

    def __str__(self) -> str:
        script = f"\n\nTo repeat it, save and run:\n\n{self.reproducer}" if self.reproducer else ""
        return f"{self.feature} is {self.verdict}: {self.detail}{script}"


def device_for(target: str) -> Device:
    """Raises a `TargetError` if nothing here can run the target."""
    return destinations.select(target, None)[1]


def check(feature: Feature, target: str) -> Outcome:
    machine = registry.machine(destinations.select(target, None)[0].target)
    module, _, name = feature.case.partition(".")
    if module == "triton_source" and importlib.util.find_spec("triton") is None:
        return Outcome(feature, Verdict.SKIPPED, "needs: pip install 'tilebridge[triton]'")
    case = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    arguments = feature.arguments_for(machine)
    try:
        result = case(target, **arguments)
    except Exception as error:
        return _failure(feature, case, target, arguments, error)
    fallback = feature.fallback(machine, result)
    return Outcome(feature, Verdict.EMULATED if fallback else Verdict.NATIVE, fallback)


def require(feature: Feature, target: str) -> Outcome:
    """Raises an AssertionError, with the reproducer, if the feature fails the backend."""
    outcome = check(feature, target)
    if outcome.fails:
        raise AssertionError(str(outcome))
    return outcome


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, UnsupportedError | ResourceError)


def _failure(
    feature: Feature, case: Callable[..., Any], target: str, arguments: Mapping[str, Any], error: Exception
) -> Outcome:
    """A part that is refused must not hide another that is wrong, so each is tried alone."""
    found = []
    for part in arguments.get(feature.parts, ()):
        narrower = {**arguments, feature.parts: (part,)}
        try:
            case(target, **narrower)
        except Exception as own:
            found.append((own, narrower))
            if not _is_refusal(own):
                break
    error, chosen = min([*found, (error, arguments)], key=lambda pair: _is_refusal(pair[0]))
    detail = str(error)
    if not isinstance(error, AssertionError) and not _is_refusal(error):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        detail = f"{type(error).__name__}: {error}\n  raised at {frame.filename}:{frame.lineno}, in {frame.name}"
    verdict = Verdict.REFUSED if _is_refusal(error) else Verdict.WRONG
    return Outcome(feature, verdict, detail, _script(case, target, chosen))


def _script(case: Callable[..., Any], target: str, arguments: Mapping[str, Any]) -> str:
    imports = re.findall(r"(?m)^(?:import|from) .*\n", inspect.getsource(importlib.import_module(case.__module__)))
    values = "".join(f", {name}={value!r}" for name, value in arguments.items())
    return f"{''.join(imports)}\n\n{inspect.getsource(case)}\n\n{case.__name__}({target!r}{values})\n"
