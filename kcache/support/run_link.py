"""What `kcache run` tells the processes under it, and what they tell it in return.

Every start of a program passes through here, so this imports next to nothing.
"""

import os
import time

LAUNCHER = "KCACHE_RUN_LAUNCHER"  # the process that started `kcache run`, and perhaps more ranks
RECORDING = "KCACHE_RUN_RECORDING"
AUDIT = "KCACHE_RUN_AUDIT"  # a word that tells this run's misses from the others in the journal
STARTED = "KCACHE_RUN_STARTED"  # in whole milliseconds
WARM = "KCACHE_RUN_WARM"  # the recordings to look ahead from, a line each
MARKS = "KCACHE_RUN_MARKS"  # the path and the name of a file in the memory of `kcache run`

# A mark is one byte, at a place of its own in that file.
USED_KCACHE, MISSED, MISSED_WHILE_FROZEN, LOST_A_RECORD, LEFT_OUT_A_RECORD = range(5)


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
