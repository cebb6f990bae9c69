"""TileLang's questions about the device. They are answered for the default target, so a simulator has answers too."""

from __future__ import annotations

import sys

from tilebridge.core.errors import TargetError
from tilebridge.core.target import Target
from tilebridge.runtime import destinations, environment
from tilebridge.runtime.profiler import current_device
from tilebridge.runtime.pytorch import constant


def _target() -> Target:
    try:
        return current_device(None).target
    except TargetError:
        return destinations.resolve(None).target


@constant
def get_max_dynamic_shared_memory(device: object = None) -> int:
    return _target().shared_bytes


get_max_dynamic_shared_size_bytes = get_max_dynamic_shared_memory


@constant
def get_num_sms(device_id: int = 0) -> int:
    return current_device(None).units


def get_device_name(device_id: int = 0) -> str:
    return current_device(None).name


def get_current_device() -> int:
    return current_device(None).place.ordinal


def device_synchronize(device: object = None) -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize(device)


def get_target_compute_version(target: object = None) -> str:
    """Such as "9.0"."""
    found = _target()
    if found.backend != "cuda":
        raise TargetError(f"{found.name} has no CUDA compute version")
    level = found.arch.removeprefix("sm_").rstrip("af")
    return f"{level[:-1]}.{level[-1]}"


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor = compute_version.split(".")[:2]
    return int(major), int(minor)


def determine_target(target: str = "auto", return_object: bool = False) -> str:
    return destinations.TargetName(destinations.resolve(target).name)


def check_hip_availability() -> bool:
    return _target().backend == "hip"


def __getattr__(name: str) -> str:
    if name == "TILELANG_CACHE_DIR":
        return environment.cache_folder()
    raise AttributeError(name)
