"""Checks of the driver, the memory and the limits that Roost runs under."""

import os
import platform
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

from fit.room import headroom_bytes
from fit.units import GiB, format_size
from placement.config.catalogue import Policy
from placement.probes import Sample
from placement.storage.home import roost_home
from serve_apps.engines.checks import Finding

_OWN_RAM_BYTES = 1 * GiB
"""About what Ray and Roost take before any model."""
_LEAST_OPEN_FILES = 4096
_LEAST_DISK_BYTES = 2 * GiB


def check_machine(sample: Sample, policy: Policy) -> Iterator[Finding]:
    yield _ram(sample, policy)
    yield from _gpus(sample)
    yield _home()
    if (files := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < _LEAST_OPEN_FILES:
        message = f"At most {files} files can be open, and each request in flight takes four."
        yield Finding("warning", "limits", message, _raise_limit("nofile=65536"))
    if (space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        message = (
            f"Address space is capped at {format_size(space)}; engines map more than they use."
        )
        yield Finding("warning", "limits", message, _raise_limit("as=unlimited"))


def _raise_limit(limit: str) -> tuple[str, ...]:
    return ("sudo", "prlimit", f"--pid={os.getppid()}", f"--{limit}")


def _ram(sample: Sample, policy: Policy) -> Finding:
    ram = sample.ram
    if ram.free_bytes is None:
        message = "Free RAM cannot be read from /proc or the cgroup, so nothing can be placed."
        return Finding("error", "machine", message, ("cat", "/proc/meminfo", "/proc/self/cgroup"))
    message = (
        f"{platform.machine()}, {sample.cores} usable cores, "
        f"{format_size(ram.free_bytes)} of {format_size(ram.total_bytes)} RAM free."
    )
    if ram.free_bytes < headroom_bytes(ram, policy.fit) + _OWN_RAM_BYTES:
        message += " After Roost itself and `policy.ram_headroom`, that leaves no room for a model."
        return Finding("warning", "machine", message, ("ps", "-eo", "rss,pid,comm", "--sort=-rss"))
    return Finding("ok", "machine", message)


def _gpus(sample: Sample) -> Iterator[Finding]:
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if sample.gpu_error:
        yield _driver_fault(sample.gpu_error)
    elif not sample.gpus:
        why = "" if setting is None else f" with CUDA_VISIBLE_DEVICES={setting!r}"
        yield Finding("ok", "gpu", f"No NVIDIA GPU is visible{why}, so models run on the CPU.")
    elif sample.cuda_version:
        yield Finding("ok", "driver", "It runs CUDA {}.{}.".format(*sample.cuda_version))
    for gpu in sample.gpus:
        if gpu.free_bytes is not None:
            memory = f"{format_size(gpu.free_bytes)} of {format_size(gpu.total_bytes)} free"
            shared = ", one pool with RAM" if sample.unified else ""
            yield Finding("ok", f"gpu {gpu.index}", f"{gpu.name}, {memory}{shared} ({gpu.key}).")


def _driver_fault(error: str) -> Finding:
    command: tuple[str, ...] = ("nvidia-smi",)
    advice = "Nothing is placed on a GPU that cannot be read."
    if "mismatch" in error:
        advice, command = "The driver was updated while loaded; reboot.", ("sudo", "reboot")
    elif "Not Loaded" in error:
        advice, command = "Load the driver, or install it.", ("sudo", "modprobe", "nvidia")
    elif "Library Not Found" in error:
        advice = "In a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES."
    elif "MIG" in error:
        advice, command = "Create one of the instances listed by:", ("nvidia-smi", "mig", "-lgip")
    return Finding("error", "driver", f"{error}. {advice}", command)


def _home() -> Finding:
    home = roost_home()
    existing = next(folder for folder in (home, *home.parents) if os.path.lexists(folder))
    elsewhere = ("export", f"ROOST_HOME={Path.cwd() / 'roost-home'}")
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        return Finding("error", "disk", f"Roost cannot write its state to {home}.", elsewhere)
    free = shutil.disk_usage(existing).free
    message = f"{format_size(free)} free for {home}."
    if free < _LEAST_DISK_BYTES:
        message += " Converted models are kept there; free some room, or set ROOST_HOME."
        return Finding("warning", "disk", message, ("du", "-h", "--max-depth=1", str(existing)))
    return Finding("ok", "disk", message)
