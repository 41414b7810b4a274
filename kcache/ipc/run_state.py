"""The variables that `kcache run` sets for its processes, and the log that they write for it.

The log tells `kcache run` what happened, such as a miss, and decides whether it warns or fails.
Every program imports this module as it starts, so it imports almost nothing itself.
"""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from kcache.util import filesystem

LAUNCHER = "KCACHE_RUN_LAUNCHER"  # the process that started `kcache run`, and perhaps more ranks
RECORDING = "KCACHE_RUN_RECORDING"
AUDIT = "KCACHE_RUN_AUDIT"  # a token that identifies this run's misses in the journal
STARTED = "KCACHE_RUN_STARTED"  # in whole milliseconds
WARM = "KCACHE_RUN_WARM"  # the recordings whose kernels are compiled speculatively, a line each
FLAGS = "KCACHE_RUN_FLAGS"  # the path and the name of the run log, which is in memory
CLIENTS = "KCACHE_RUN_CLIENTS"  # the clients that are turned on, joined by commas
WATCH = "KCACHE_RUN_WATCH"  # for the C library: see run/uncached.py
HOOK = "KCACHE_RUN_HOOK"  # the path of the C library
PROXY = "KCACHE_RUN_PROXY"  # the C library's command to start the proxy, one argument a line

# The folder with the sitecustomize.py that installs the clients, for PYTHONPATH.
SITE = f"{os.path.dirname(os.path.dirname(os.path.abspath(__file__)))}/run/site"

# The run log starts with flags. Each value is the offset of one byte, so the C library can set it.
USED_KCACHE, LOST_A_RECORD, LEFT_OUT_A_RECORD, LOST_A_CALL = 0, 3, 4, 5
_EVENTS_START = 16  # events follow the flags, as JSON lines

Event = dict[str, Any]  # run/summary.py lists the kinds


def launcher() -> str:
    """Return an id that the ranks of one job share, so that they can share a service.

    It is the id that `kcache run` passed down, or else the parent's process id. A process that init
    started gets an id of its own, since init's children are unrelated.
    """
    parent = os.getppid()
    return os.environ.get(LAUNCHER) or str(parent if parent > 1 else f"alone-{os.getpid()}")


def started() -> float:
    """Return the time at which `kcache run` started, or the current time outside it."""
    given = os.environ.get(STARTED, "")
    return int(given) / 1000 if given.isdecimal() else time.time()


def recordings() -> tuple[str, ...]:
    return tuple(filter(None, os.environ.get(WARM, "").split("\n")))


def _is_ours(path: str) -> bool:
    return "/kcache/lib/" in path and path.endswith("/hook.so")


def _preloaded(environment: Mapping[str, str]) -> list[str]:
    return environment.get("LD_PRELOAD", "").replace(":", " ").split()


def hook_library() -> str:
    """Return the path of the C library that `kcache run` preloads, or "" if none is found."""
    return os.environ.get(HOOK, "") if os.path.exists(os.environ.get(HOOK, "")) else ""


def without_hook(environment: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of the environment in which kcache's C library is not preloaded or named."""
    rest = {name: value for name, value in environment.items() if name not in (PROXY, HOOK)}
    if any(map(_is_ours, paths := _preloaded(rest))):
        del rest["LD_PRELOAD"]
        if others := ":".join(path for path in paths if not _is_ours(path)):
            rest["LD_PRELOAD"] = others
    return rest


def _open_log(mode: int) -> int:
    """Open the enclosing `kcache run`'s log. Raise OSError if there is none that can be reached."""
    path, _, name = os.environ.get(FLAGS, "").partition(" ")
    # On another machine the same path may be an unrelated process's file.
    if not name or name not in os.readlink(path):
        raise FileNotFoundError(path)
    return os.open(path, mode)


def set_flag(flag: int) -> None:
    """Set a flag, such as USED_KCACHE, for the enclosing `kcache run`, if one can be reached."""
    with suppress(OSError), open(_open_log(os.O_WRONLY), "wb", buffering=0) as file:
        os.pwrite(file.fileno(), b"\1", flag)


def add_event(kind: str, **details: object) -> None:
    """Append an event to the enclosing `kcache run`'s log, if one can be reached."""
    if FLAGS in os.environ:
        import json

        line = json.dumps({"kind": kind, **details}).encode() + b"\n"
        with suppress(OSError), open(_open_log(os.O_WRONLY | os.O_APPEND), "wb", 0) as file:
            file.write(line)


class EventReader:
    """Reads the enclosing `kcache run`'s log as it grows."""

    def __init__(self) -> None:
        self._offset = _EVENTS_START

    def new_events(self) -> list[Event]:
        data = b""
        with suppress(OSError), open(_open_log(os.O_RDONLY), "rb") as file:
            file.seek(self._offset)
            data = file.read()
        self._offset += data.rfind(b"\n") + 1
        return list(_parsed(data))


def _parsed(data: bytes) -> Iterator[Event]:
    import json

    for line in data.split(b"\n")[:-1]:
        with suppress(ValueError):
            yield json.loads(line)


class RunLog:
    """`kcache run`'s end of the log that its processes write to.

    The file is in memory, so a kill leaves nothing behind. `address` is the value for FLAGS.
    """

    def __init__(self) -> None:
        name = f"kcache-{os.urandom(8).hex()}"
        self._fd = filesystem.memory_file(name)
        os.ftruncate(self._fd, _EVENTS_START)
        self.address = f"/proc/{os.getpid()}/fd/{self._fd} {name}"

    def has(self, flag: int) -> bool:
        return os.pread(self._fd, 1, flag) == b"\1"

    def events(self) -> list[Event]:
        return list(_parsed(os.pread(self._fd, os.fstat(self._fd).st_size, _EVENTS_START)))

    def forward_to_parent(self) -> None:
        """Copy the log to the outer `kcache run`, if this one runs under another."""
        for flag in filter(self.has, range(_EVENTS_START)):
            set_flag(flag)
        for event in self.events():
            add_event(**event)
