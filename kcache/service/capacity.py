"""How many compiles may run here at once."""

import math
from collections.abc import Iterator
from pathlib import Path

_BYTES_PER_WORKER = 600 << 20


def workers(cpus: int, root: Path = Path("/")) -> int:
    """Return how many workers fit in `cpus` cores, free memory and our cgroups; at least 1.

    `root` is where /proc and /sys are looked for.
    """
    limits: list[float] = [cpus, free_bytes(root) / _BYTES_PER_WORKER]
    for group in _cgroups(root):
        cpu = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(cpu) == 2:
            limits.append(math.ceil(cpu[0] / cpu[1]))
    return max(1, int(min(limits)))


def free_bytes(root: Path = Path("/")) -> float:
    """Return how much more memory the machine and our cgroups allow. It is infinite if unknown."""
    limits = [_field(root / "proc/meminfo", "MemAvailable:") * 1024 or math.inf]
    for group in _cgroups(root):
        if memory := _numbers(group, "memory.max", "memory.limit_in_bytes"):
            # In cgroup v1, plain "rss" leaves out the child groups, where a job's steps run.
            used = max(_field(group / "memory.stat", name) for name in ("anon", "total_rss", "rss"))
            limits.append(memory[0] - used)
    return min(limits)


def _cgroups(root: Path) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        inner = Path(path.lstrip("/"))
        for folder in (inner, *inner.parents):
            yield root / "sys/fs/cgroup" / controllers / folder


def _numbers(group: Path, *names: str) -> list[int]:
    """Return the numbers in these cgroup files, of version 1 or 2. Skip "max" and -1 (no limit)."""
    return [int(word) for name in names for word in _read(group / name).split() if word.isdigit()]


def _field(path: Path, name: str) -> int:
    rows = (line.split() for line in _read(path).splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), 0)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
