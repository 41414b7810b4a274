"""What `kcache run` tells the processes under it, and what they tell it in return.

Every start of a program passes through here, so this imports next to nothing.
"""

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

LAUNCHER = "KCACHE_RUN_LAUNCHER"  # the process that started `kcache run`, and perhaps more ranks
RECORDING = "KCACHE_RUN_RECORDING"
AUDIT = "KCACHE_RUN_AUDIT"  # a word that tells this run's misses from the others in the journal
STARTED = "KCACHE_RUN_STARTED"  # in whole milliseconds
WARM = "KCACHE_RUN_WARM"  # the recordings to look ahead from, a line each
MARKS = "KCACHE_RUN_MARKS"  # the path and the name of a file in the memory of `kcache run`
DESK = "KCACHE_RUN_DESK"  # the command with which the C library starts its desk, a word a line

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
    return path.endswith(f"/kcache/lib/{os.uname().machine}/audit.so")


def audit_library() -> str:
    """The C library that this process has in front of its compilers, if any."""
    paths = os.environ.get("LD_AUDIT", "").split(":") if DESK in os.environ else []
    return next((p for p in paths if _is_ours(p) and os.path.exists(p)), "")


def without_the_library(environment: "Mapping[str, str]") -> dict[str, str]:
    paths = environment.get("LD_AUDIT", "").split(":")
    others = ":".join(path for path in paths if path and not _is_ours(path))
    rest = {name: value for name, value in environment.items() if name not in ("LD_AUDIT", DESK)}
    return rest | ({"LD_AUDIT": others} if others else {})


def leave_mark(mark: int) -> None:
    path, _, name = os.environ.get(MARKS, "").partition(" ")
    try:
        # On another machine the same path may be a stranger's file.
        if name and name in os.readlink(path):
            fd = os.open(path, os.O_WRONLY)
            try:
                os.pwrite(fd, b"\1", mark)
            finally:
                os.close(fd)
    except OSError:
        pass


class Marks:
    """The other end of `leave_mark`. Being in memory, it leaves nothing behind after a kill."""

    def __init__(self) -> None:
        import ctypes  # conda's Python has no os.memfd_create

        name, close_on_exec = f"kcache-{os.urandom(8).hex()}", 1
        self._fd = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), "can't make a file in memory")
        self.address = f"/proc/{os.getpid()}/fd/{self._fd} {name}"

    def has(self, mark: int) -> bool:
        return os.pread(self._fd, 1, mark) == b"\1"

    def pass_on(self) -> None:
        """To the `kcache run` that this one may be running under."""
        for mark in filter(self.has, range(os.fstat(self._fd).st_size)):
            leave_mark(mark)
