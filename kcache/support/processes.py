"""Questions about other processes."""

import os


def is_running(pid: int) -> bool:
    """False too for one that has ended and is waiting for its parent to notice."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as status:
            fields = status.read().rpartition(b")")[2].split()
        state, threads = fields[0], int(fields[17])
        return state != b"Z" or threads > 1
    except (OSError, IndexError):
        pass
    try:
        os.kill(pid, 0)  # /proc may hide another user's processes
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
