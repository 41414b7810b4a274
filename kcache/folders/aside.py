"""Move the user's files out of a folder while a run records it, and back again.

They wait beside it, in FOLDER.kcache-aside. After a kill, the next run that uses the folder finds
them there. The caller must be alone in using the folder.
"""

import os
import shutil
import stat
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
    aside = (path := os.path.realpath(path)) + _SUFFIX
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
    try:
        _merge(aside, path, keeps_both)
    except OSError as error:
        problem = f"can't move your files back from {aside}: {error.strerror}"
        raise KcacheError(f"{problem}; move them by hand") from None


def _merge(aside: str, path: str, keeps_both: bool) -> None:
    if not _is_folder(path):  # the program has removed it, or put a link or a file in its place
        _rename_away(path)
        os.mkdir(path)
    for name in os.listdir(aside):
        source, target = f"{aside}/{name}", f"{path}/{name}"
        if _is_folder(source) and _is_folder(target):
            mode = stat.S_IMODE(os.stat(source).st_mode)
            for folder in (source, target):
                os.chmod(folder, mode | stat.S_IRWXU)
            _merge(source, target, keeps_both)
            os.chmod(target, mode)
            continue
        if keeps_both:
            _rename_away(target)
        elif os.path.lexists(target):
            (shutil.rmtree if _is_folder(target) else os.unlink)(target)
        os.rename(source, target)
    os.rmdir(aside)


def _rename_away(path: str) -> None:
    with suppress(FileNotFoundError):
        os.rename(path, f"{path}.kcache-{os.urandom(4).hex()}")


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
