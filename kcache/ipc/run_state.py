"""The variables that `kcache run` sets for its processes, and the flags that they set for it.

The flags tell `kcache run` what happened, such as a miss, and decide whether it warns or fails.
Every program imports this module as it starts, so it imports almost nothing itself.
"""

import os
import time
from collections.abc import Mapping

from kcache.util import filesystem

LAUNCHER = "KCACHE_RUN_LAUNCHER"  # the process that started `kcache run`, and perhaps more ranks
RECORDING = "KCACHE_RUN_RECORDING"
AUDIT = "KCACHE_RUN_AUDIT"  # a token that identifies this run's misses in the journal
STARTED = "KCACHE_RUN_STARTED"  # in whole milliseconds
WARM = "KCACHE_RUN_WARM"  # the recordings whose kernels are compiled speculatively, a line each
FLAGS = "KCACHE_RUN_FLAGS"  # the path and the name of the in-memory file of run flags
HOOK = "KCACHE_RUN_HOOK"  # the path of the C library
PROXY = "KCACHE_RUN_PROXY"  # the C library's command to start the proxy, one argument a line

# The run flags. Each value is the offset of one byte in the file that FLAGS names.
USED_KCACHE, MISSED, MISSED_WHILE_FROZEN, LOST_A_RECORD, LEFT_OUT_A_RECORD, LOST_A_CALL = range(6)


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


def set_flag(flag: int) -> None:
    """Set a flag, such as MISSED, for the enclosing `kcache run`, if one can be reached."""
    path, _, name = os.environ.get(FLAGS, "").partition(" ")
    try:
        # On another machine the same path may be an unrelated process's file.
        if name and name in os.readlink(path):
            fd = os.open(path, os.O_WRONLY)
            try:
                os.pwrite(fd, b"\1", flag)
            finally:
                os.close(fd)
    except OSError:
        pass


class RunFlags:
    """`kcache run`'s end of the flags: the file that `set_flag` writes to in its processes.

    The file is in memory, so a kill leaves nothing behind. `address` is the value for FLAGS.
    """

    def __init__(self) -> None:
        name = f"kcache-{os.urandom(8).hex()}"
        self._fd = filesystem.memory_file(name)
        self.address = f"/proc/{os.getpid()}/fd/{self._fd} {name}"

    def has(self, flag: int) -> bool:
        return os.pread(self._fd, 1, flag) == b"\1"

    def forward_to_parent(self) -> None:
        """Copy the flags to the outer `kcache run`, if this one runs under another."""
        for flag in filter(self.has, range(os.fstat(self._fd).st_size)):
            set_flag(flag)
