"""Put the files of a release's folder in place, beside whatever else is there."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from kcache.folders.packing import Contents
from kcache.folders.places import State
from kcache.util import text
from kcache.util.errors import KcacheError

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class Restored(NamedTuple):
    """The result of `restore`, as relative paths."""

    files: set[str]  # all that the folder now holds
    kept: list[str]  # those that differ from the release's, but are not kcache's to replace


def restore(
    path: str, parts: Sequence[Contents], entries: Sequence[str], is_alone: bool
) -> Restored:
    """Make the folder `path` hold the files of `parts`, of which the later ones win.

    `entries` are the paths that those came from. The files that kcache has put there before are
    mended, replaced or removed, unless another run is using them. No other file is changed.
    """
    wanted = {name: part for part in parts for name in part.files}
    earlier, present = State.of(path), files_in(path)
    ours, kept = present.intersection(earlier.files), []
    if is_alone or earlier.entries != tuple(entries):
        for name in sorted(present if is_alone else present & wanted.keys()):
            is_ours = is_alone and name in ours
            if name not in wanted:
                if is_ours:
                    present.remove(_removed(path, name))
            elif not _holds(f"{path}/{name}", wanted[name].read(name, path)):
                if is_ours:
                    present.remove(_removed(path, name))
                else:
                    kept.append(name)
    missing = [name for name in wanted if name not in present]
    state = State(path, tuple(entries), (*sorted(ours & present), *missing))
    if missing or is_alone:
        state.save()  # first, so that a file that a kill has cut short is mended next time
    for folder in sorted({folder for part in parts for folder in part.folders}):
        _make_folder(f"{path}/{folder}")
    _write(path, missing, wanted)
    return Restored(present.union(missing), kept)


def files_in(path: str) -> set[str]:
    """Return the relative path of everything below a folder that is not a folder itself."""
    found, unvisited = set(), [""]
    while unvisited:
        below = unvisited.pop()
        with suppress(OSError), os.scandir(f"{path}/{below}") as children:
            for child in children:
                if not child.is_dir(follow_symlinks=False):
                    found.add(below + child.name)
                elif child.name != "__pycache__":
                    unvisited.append(f"{below}{child.name}/")
    return found


def _removed(path: str, name: str) -> str:
    """Remove a file, and the folders below `path` that it leaves empty. Return `name`."""
    os.unlink(f"{path}/{name}")
    with suppress(OSError):
        folder = name
        while folder := os.path.dirname(folder):
            os.rmdir(f"{path}/{folder}")
    return name


def _holds(file: str, data: bytes) -> bool:
    with suppress(OSError):
        return text.read_regular(file, len(data))[0] == data and not os.path.islink(file)
    return False


def _make_folder(path: str) -> None:
    try:
        os.mkdir(path)
    except FileExistsError:
        if os.path.islink(path) or not os.path.isdir(path):
            raise KcacheError(f"{path} is a link or a file, where it needs a folder") from None


def _write(path: str, names: Sequence[str], parts: dict[str, Contents]) -> None:
    for name in names:
        data = (part := parts[name]).read(name, path)
        mode, modified, _ = part.files[name]
        fd = os.open(f"{path}/{name}", _NEW_FILE, mode & 0o777 | 0o600)
        try:
            while data:
                data = data[os.write(fd, data) :]
            os.utime(fd, ns=(modified, modified))
        except OSError:
            os.unlink(f"{path}/{name}")  # or the program would load a part of it
            raise
        finally:
            os.close(fd)
