"""A private folder that is deleted after use, or else by the next process that wants one."""

import fcntl
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PREFIX = "kcache-worker-"


def parent() -> str:
    try:
        return tempfile.gettempdir()
    except OSError:  # a read-only container
        return "/dev/shm"


@contextmanager
def folder() -> Iterator[str]:
    _sweep()
    path = f"{os.path.realpath(parent())}/{_PREFIX}{os.urandom(8).hex()}"
    try:
        with suppress(OSError):  # only precompiled headers need it
            os.mkdir(path, 0o700)
            fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)  # until the last fork ends
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def _sweep() -> None:
    for path in glob.glob(f"{glob.escape(parent())}/{_PREFIX}*"):
        with suppress(OSError):
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                status = os.fstat(fd)
                if status.st_uid == os.getuid() and abs(time.time() - status.st_mtime) > 10:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path)
            finally:
                os.close(fd)
