"""What `kcache run` tells the processes under it, and what they tell it in return.

Every start of a program passes through here, so this imports next to nothing.
"""

import os
import time
from collections.abc import Mapping

from kcache.util import filesystem

LAUNCHER = "KCACHE_RUN_LAUNCHER"  # the process that started `kcache run`, and perhaps more ranks
RECORDING = "KCACHE_RUN_RECORDING"
AUDIT = "KCACHE_RUN_AUDIT"  # a word that tells this run's misses from the others in the journal
STARTED = "KCACHE_RUN_STARTED"  # in whole milliseconds
WARM = "KCACHE_RUN_WARM"  # the recordings to look ahead from, a line each
FLAGS = "KCACHE_RUN_FLAGS"  # the path and the name of a file in the memory of `kcache run`
HOOK = "KCACHE_RUN_HOOK"  # the path of the C library
PROXY = "KCACHE_RUN_PROXY"  # the command with which the C library starts its desk, a word a line

# A mark is one byte, at a place of its own in that file.
USED_KCACHE, MISSED, MISSED_WHILE_FROZEN, LOST_A_RECORD, LEFT_OUT_A_RECORD, LOST_A_CALL = range(6)


def launcher() -> str:
    """Equal for the ranks of one job. Those that init started have nothing else in common."""
    parent = os.getppid()
    return os.environ.get(LAUNCHER) or str(parent if parent > 1 else f"alone-{os.getpid()}")


def started() -> float:
    """When this run began. Without `kcache run`, that is now."""
    given = os.environ.get(STARTED, "")
    return int(given) / 1000 if given.isdecimal() else time.time()


def recordings() -> tuple[str, ...]:
    return tuple(filter(None, os.environ.get(WARM, "").split("\n")))


def _is_ours(path: str) -> bool:
    return "/kcache/lib/" in path and path.endswith("/hook.so")


def _preloaded(environment: Mapping[str, str]) -> list[str]:
    return environment.get("LD_PRELOAD", "").replace(":", " ").split()


def hook_library() -> str:
    """Return the path of the C library that is in front of this process's compilers, if any."""
    return os.environ.get(HOOK, "") if os.path.exists(os.environ.get(HOOK, "")) else ""


def without_the_library(environment: Mapping[str, str]) -> dict[str, str]:
    rest = {name: value for name, value in environment.items() if name not in (PROXY, HOOK)}
    if any(map(_is_ours, paths := _preloaded(rest))):
        del rest["LD_PRELOAD"]
        if others := ":".join(path for path in paths if not _is_ours(path)):
            rest["LD_PRELOAD"] = others
    return rest


def set_flag(flag: int) -> None:
    path, _, name = os.environ.get(FLAGS, "").partition(" ")
    try:
        # On another machine the same path may be a stranger's file.
        if name and name in os.readlink(path):
            fd = os.open(path, os.O_WRONLY)
            try:
                os.pwrite(fd, b"\1", flag)
            finally:
                os.close(fd)
    except OSError:
        pass


class RunFlags:
    """The other end of `leave_mark`. Being in memory, it leaves nothing behind after a kill."""

    def __init__(self) -> None:
        name = f"kcache-{os.urandom(8).hex()}"
        self._fd = filesystem.memory_file(name)
        self.address = f"/proc/{os.getpid()}/fd/{self._fd} {name}"

    def has(self, flag: int) -> bool:
        return os.pread(self._fd, 1, flag) == b"\1"

    def pass_on(self) -> None:
        """To the `kcache run` that this one may be running under."""
        for flag in filter(self.has, range(os.fstat(self._fd).st_size)):
            set_flag(flag)
