"""The user's private place for folders, since whoever can write to one can run code as that user.

    lock          held while a folder is restored, or the place is trimmed
    NAME-ID/      a library's folder that is being recorded, or that was restored
    ID.json       for any restored folder: where it is, its entries, and the files put there

A run holds a lock on each folder that it uses: a shared one, unless it is writing the folder.
"""

import fcntl
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from kcache import settings
from kcache.model.request import content_digest
from kcache.util import filesystem, locks, text
from kcache.util.errors import KcacheError, UsageError

_WAIT_SECONDS = 60


class State(NamedTuple):
    """What kcache has put into a folder. Every other file there is the user's or the program's."""

    path: str
    entries: tuple[str, ...] = ()  # the paths of their files, in a store or a layer
    files: Mapping[str, int] = {}  # with their mtimes; one with another time has been changed since

    @classmethod
    def of(cls, path: str) -> "State":
        return _read(_state_file(path)) or cls(path)

    def save(self) -> None:
        with filesystem.replacing(_state_file(self.path)) as file:
            file.write(json.dumps(self).encode())


def _state_file(path: str) -> str:
    return f"{root()}/{content_digest(os.fsencode(os.path.realpath(path)))}.json"


def _read(state_file: str) -> State | None:
    with suppress(OSError, ValueError, TypeError):
        path, entries, files = json.loads(text.read_regular(state_file, 1 << 30)[0])
        return State(path, tuple(entries), dict(files))
    return None


def _candidates() -> list[str]:
    cache, temporary = settings.cache_folder(), filesystem.temporary_parent()
    return [f"{cache}-folders"] * bool(cache) + [f"{temporary}/kcache-folders-{os.geteuid()}"]


def root() -> str:
    """Return the place, which is in the user's cache folder if that can be written."""
    for path in _candidates():
        with suppress(OSError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.mkdir(path, 0o700)
        if filesystem.is_private(path) and os.access(path, os.W_OK):
            return path
    raise KcacheError(f"neither {' nor '.join(_candidates())} is a private folder to write to")


def of_path(name: str, chosen: settings.Settings, *files: str | None) -> str:
    """Return where a folder that is named by its path lies. Raise UsageError unless it is a cache.

    It must not hold any of `files`, or anything else that a run needs.
    """
    path, stores = os.path.abspath(os.path.expanduser(name)), (chosen.dir, *chosen.layers)
    needed = (*stores, ".", os.path.expanduser("~"), sys.prefix, root(), *filter(None, files))
    clashes = [x for x in needed if holds(path, x)] + [x for x in stores if holds(x, path)]
    if clashes:
        other = os.path.abspath(clashes[0])
        raise UsageError(f"{name} is no cache of its own: it overlaps {other}")
    return path


def holds(folder: str, path: str) -> bool:
    return f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(folder).rstrip('/')}/")


@contextmanager
def turn() -> Iterator[None]:
    """Wait until none of this user's other commands is setting a folder up."""
    with locks.locked(f"{root()}/lock", _WAIT_SECONDS) as result:
        if result is locks.LockResult.BUSY:
            raise KcacheError(f"another command has kept {root()}/lock for too long")
        yield


class Use:
    """A run's lock on a folder, which is made if it is missing. `close` ends it."""

    def __init__(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self.is_alone = self._lock(fcntl.LOCK_EX)

    def share(self) -> None:
        """Let other runs use the folder too, and wait for one that is writing it."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while not self._lock(fcntl.LOCK_SH):
            if time.monotonic() > deadline:
                raise KcacheError("another run is recording or restoring it")
            time.sleep(0.01)

    def _lock(self, kind: int) -> bool:
        try:
            fcntl.flock(self._fd, kind | fcntl.LOCK_NB)
        except OSError as error:  # any other error means that this file system has no locks
            return not isinstance(error, BlockingIOError)
        return True

    def close(self) -> None:
        os.close(self._fd)


def trim(dry_run: bool) -> int:
    """Remove the folders here whose entries are gone and that no run uses. Return their number."""
    removed = 0
    for place in filter(filesystem.is_private, _candidates()):
        with suppress(OSError), locks.locked(f"{place}/lock", 0) as is_held:
            paths = [f"{place}/{name}" for name in os.listdir(place)] if is_held else []
            states = {path: _read(path) for path in paths if path.endswith(".json")}
            needed = {x.path for x in states.values() if x and any(map(os.path.exists, x.entries))}
            for folder in (x for x in paths if os.path.isdir(x) and x not in needed):
                removed += _remove_if_unused(folder, dry_run)
            for path, state in states.items():
                if not (dry_run or (state and os.path.exists(state.path))):
                    os.unlink(path)
    return removed


def _remove_if_unused(folder: str, dry_run: bool) -> bool:
    use = Use(folder)
    if use.is_alone and not dry_run:
        shutil.rmtree(folder, ignore_errors=True)
    use.close()
    return use.is_alone
