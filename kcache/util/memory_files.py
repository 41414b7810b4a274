"""Files that live in memory, and so need no disk and leave nothing behind."""

import ctypes

_CLOSE_ON_EXEC = 1


def create(name: str) -> int:
    """Return the descriptor of a new one. conda's Python has no `os.memfd_create`."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), "can't make a file in memory")
    return fd
