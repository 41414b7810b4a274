"""The variables that `kcache run` sets for its processes, and the log that they write for it.

The log tells `kcache run` what happened, such as a miss, and decides whether it warns or fails.
Every program imports this module as it starts, so it imports almost nothing itself.
"""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

LAUNCHER = "KCACHE_RUN_LAUNCHER"  # the process that started `kcache run`, and perhaps more ranks
RECORDING = "KCACHE_RUN_RECORDING"  # the recordings that are being made, a line each
AUDIT = "KCACHE_RUN_AUDIT"  # a token that identifies this run's misses in the journal
STARTED = "KCACHE_RUN_STARTED"  # in whole milliseconds
WARM = "KCACHE_RUN_WARM"  # the recordings whose kernels are compiled speculatively, a line each
FLAGS = "KCACHE_RUN_FLAGS"  # the path and the name of the run log, which is in memory
FOLDERS = "KCACHE_RUN_FOLDERS"  # the libraries whose folders are recorded or restored, a line each
CLIENTS = "KCACHE_RUN_CLIENTS"  # the clients that are turned on, joined by commas
IMPORTS = "KCACHE_RUN_IMPORTS"  # the modules that the import hook watches for
WATCH = "KCACHE_RUN_WATCH"  # for the C library: see run/watched.py
SITE_FOLDER = "KCACHE_RUN_SITE"  # SITE, which the C library puts back on a replaced PYTHONPATH
COMMANDS = "KCACHE_RUN_COMMANDS"  # if compiler commands are served, the id of `kcache run`
HOOK = "KCACHE_RUN_HOOK"  # the path of the C library
PROXY = "KCACHE_RUN_SPAWN"  # the C library's command to start the proxy, one argument a line

# The folder with the sitecustomize.py that installs the clients, for PYTHONPATH.
SITE = f"{os.path.dirname(os.path.dirname(os.path.abspath(__file__)))}/run/site"

# The run log starts with flags. Each value is the offset of one byte, so the C library can set it.
USED_KCACHE, LOST_A_RECORD, LEFT_OUT_A_RECORD, LOST_A_CALL = 0, 3, 4, 5
EVENTS_START = 16  # events follow the flags, as JSON lines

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


def is_run(pid: int) -> bool:
    """Return whether this is the enclosing `kcache run`, which has stayed as a parent."""
    return os.environ.get(FLAGS, "").startswith(f"/proc/{pid}/")


def paths_in(variable: str) -> tuple[str, ...]:
    """Return the lines of WARM, RECORDING or FOLDERS."""
    return tuple(filter(None, os.environ.get(variable, "").split("\n")))


def _is_ours(path: str) -> bool:
    return "/kcache/lib/" in path and path.endswith("/hook.so")


def _preloaded(environment: Mapping[str, str]) -> list[str]:
    return environment.get("LD_PRELOAD", "").replace(":", " ").split()


def hook_library() -> str:
    """Return the path of the C library that `kcache run` preloads, or "" if none is found."""
    return os.environ.get(HOOK, "") if os.path.exists(os.environ.get(HOOK, "")) else ""


def without_hook(environment: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of the environment in which kcache's C library is not preloaded or named."""
    rest = {
        name: value
        for name, value in environment.items()
        if name not in (PROXY, HOOK, SITE_FOLDER, COMMANDS)
    }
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
    if FLAGS in os.environ:
        try:
            with open(_open_log(os.O_WRONLY), "wb", buffering=0) as file:
                os.pwrite(file.fileno(), b"\1", flag)
        except OSError:
            _send(bytes([flag]))


def add_event(kind: str, **details: object) -> None:
    """Append an event to the enclosing `kcache run`'s log, if one can be reached."""
    if FLAGS in os.environ:
        import json

        line = json.dumps({"kind": kind, **details}).encode() + b"\n"
        try:
            with open(_open_log(os.O_WRONLY | os.O_APPEND), "wb", 0) as file:
                file.write(line)
        except OSError:
            _send(line)


def socket_address(name: str) -> str:
    """Return the address of a log's socket. Anyone can see that, so it is only half of the name."""
    return f"\0{name[: len(name) // 2]}"


def _send(message: bytes) -> None:
    """Send a flag's offset or an event to the log's socket, after the log's whole name.

    This is for a process that can't open the log, as when it is another user's.
    """
    from _socket import AF_UNIX, SOCK_DGRAM, socket

    name = os.environ[FLAGS].partition(" ")[2]
    with suppress(OSError), closing(socket(AF_UNIX, SOCK_DGRAM)) as channel:
        channel.settimeout(10)
        channel.sendto(name.encode() + message, socket_address(name))


class EventReader:
    """Reads the enclosing `kcache run`'s log as it grows."""

    def __init__(self) -> None:
        self._offset = EVENTS_START

    def new_events(self) -> list[Event]:
        data = b""
        with suppress(OSError), open(_open_log(os.O_RDONLY), "rb") as file:
            file.seek(self._offset)
            data = file.read()
        self._offset += data.rfind(b"\n") + 1
        return list(parsed(data))


def parsed(data: bytes) -> Iterator[Event]:
    import json

    for line in data.split(b"\n")[:-1]:
        with suppress(ValueError):
            yield json.loads(line)
