"""Move the user's files out of a folder while a run records it, and back again.

They wait beside it, in FOLDER.kcache-aside. After a kill, the next run that uses the folder finds
them there. The caller must be alone in using the folder.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kcache.util.errors import KcacheError

_SUFFIX = ".kcache-aside"


@contextmanager
def emptied(path: str) -> Iterator[None]:
    """Empty a folder for the block. Afterwards, the user's files replace any of the same names."""
    recover(path := os.path.realpath(path))
    try:
        _move_out(path)
        yield
    finally:
        _put_back(path + _SUFFIX, path, keeps_both=False)


def recover(path: str) -> None:
    """Put back the files that a killed run has left beside a folder."""
    aside = os.path.realpath(path) + _SUFFIX
    if _is_folder(aside) and os.stat(aside).st_uid != os.geteuid():
        raise KcacheError(f"another user has left {aside}")
    _put_back(aside, path, keeps_both=True)


def _move_out(path: str) -> None:
    try:
        if names := os.listdir(path):
            os.mkdir(path + _SUFFIX, 0o700)
        for name in names:
            os.rename(f"{path}/{name}", f"{path}{_SUFFIX}/{name}")
    except OSError as error:
        problem = f"can't move its files aside, to {path}{_SUFFIX}: {error.strerror}"
        raise KcacheError(f"{problem}; empty it first") from None


def _put_back(aside: str, path: str, keeps_both: bool) -> None:
    """Merge `aside` into `path`. With `keeps_both`, rename a file that is in the way."""
    if not _is_folder(aside):
        return
    os.makedirs(path, exist_ok=True)
    for name in os.listdir(aside):
        source, target = f"{aside}/{name}", f"{path}/{name}"
        if _is_folder(source) and _is_folder(target):
            shutil.copymode(source, target)
            _put_back(source, target, keeps_both)
            continue
        with suppress(FileNotFoundError):
            if keeps_both:
                os.rename(target, f"{target}.kcache-{os.urandom(4).hex()}")
            else:
                (shutil.rmtree if _is_folder(target) else os.unlink)(target)
        os.rename(source, target)
    os.rmdir(aside)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
