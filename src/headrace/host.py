"""What this process may use of the machine: affinity and cgroup limits count, not just what is installed."""

import contextlib
import math
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE, _TPUS = "0x1ae0", {"0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}  # v4, v5p, v5e, v6e and v7


def has_tpu() -> bool:
    """Asks the PCI bus, so that a machine with none never imports JAX."""
    return any(
        vendor.read_text().strip() == _GOOGLE and vendor.with_name("device").read_text().strip() in _TPUS
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )


def cache_folder() -> Path:
    if chosen := os.environ.get("HEADRACE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "headrace"


def write_whole(path: Path, data: bytes) -> None:
    """Another process finds the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (part := path.with_name(f".{uuid.uuid4().hex}")).write_bytes(data)
    part.replace(path)


def usable_cores() -> int:
    """Physical ones: a second thread on a core adds no arithmetic units and no bandwidth."""
    logical = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [logical, psutil.cpu_count(logical=False) or logical]
    for group in _cgroups("cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us") + _numbers(
            group / "cpu.cfs_period_us"
        )
        if len(quota) == 2:
            limits.append(math.floor(quota[0] / quota[1]))
    return max(min(limits), 1)


def total_memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_memory_bytes() -> int:
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _memory_limits())])


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit that applies, and what is used of it. Cached files are left out, since they give way."""
    for group in _cgroups("memory"):
        for limit in _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes"):
            statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            yield limit, int(statistics.get("anon") or statistics.get("total_rss") or 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, in either version of cgroups."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / group for group in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    """Those that are limits; "max" and -1 are not."""
    with contextlib.suppress(OSError):
        return [int(word) for word in file.read_text().split() if word.isdigit()]
    return []
