"""Put the files of a release's folder in place, beside whatever else is there."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from kcache.folders.packing import Contents
from kcache.folders.places import State
from kcache.util import processes, text
from kcache.util.errors import KcacheError

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_WORTH_A_PROCESS = 1000  # files; threads would spend their time on the interpreter's lock


class Restored(NamedTuple):
    """The result of `restore`, as relative paths."""

    files: set[str]  # all that the folder now holds
    kept: list[str]  # those that stay in place of the release's


def restore(
    path: str, parts: Sequence[Contents], entries: Sequence[str], is_alone: bool, is_private: bool
) -> Restored:
    """Make the folder `path` hold the files of `parts`, of which the later ones win.

    `entries` are the paths that those came from. Unless another run is using the folder, the files
    that kcache has put there are mended, replaced or removed. If it `is_private`, so is any file
    that is in the way.
    """
    wanted = {name: part for part in parts for name in part.files}
    earlier, present, kept = State.of(path), files_in(path), []
    is_same_release = earlier.entries == tuple(entries)
    for name in sorted(present) if is_alone or not is_same_release else ():
        file, is_claimed = f"{path}/{name}", name in earlier.files
        is_ours = is_private or (is_claimed and os.lstat(file).st_mtime_ns == earlier.files[name])
        if name not in wanted:
            if is_alone and is_claimed and is_ours:
                present.remove(_removed(path, name))
        elif (there := _start_of(file, data := wanted[name].read(name, path))) != data:
            if is_alone and (is_ours or (is_claimed and there is not None)):
                present.remove(_removed(path, name))
            elif not (is_same_release and is_claimed):  # or the library itself has updated it
                kept.append(name)
    missing = [name for name in wanted if name not in present]
    if missing or is_alone:  # first, so that a file that a kill has cut short is mended next time
        times = {
            name: time
            for name, time in earlier.files.items()
            if name in present and (not is_alone or name not in kept)
        }
        times |= {name: wanted[name].files[name].modified for name in missing}
        State(path, tuple(entries) if is_alone else earlier.entries, times).save()
    for folder in sorted({folder for part in parts for folder in part.folders}):
        _make_folder(f"{path}/{folder}")
    size = max(_WORTH_A_PROCESS, -(-len(missing) // min(len(os.sched_getaffinity(0)), 8)))
    shares = [missing[start : start + size] for start in range(0, len(missing), size)]
    for failed in processes.in_forks(partial(_write, path, parts=wanted), shares):
        for name in files_in(path).intersection(failed):
            os.unlink(f"{path}/{name}")
        _write(path, failed, wanted)  # again, for its error
    return Restored(present.union(missing), kept)


def remove_others(path: str, parts: Sequence[Contents]) -> None:
    """Remove the files that programs have added to a private folder."""
    for name in files_in(path).difference(*(part.files for part in parts)):
        _removed(path, name)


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


def _start_of(file: str, data: bytes) -> bytes | None:
    """Return a regular file's bytes if they are all or the start of `data`, and otherwise None."""
    with suppress(OSError):
        found = text.read_regular(file, len(data))[0]
        return found if data.startswith(found) and not os.path.islink(file) else None
    return None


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
        try:
            fd = os.open(f"{path}/{name}", _NEW_FILE, mode & 0o777 | 0o600)
        except FileExistsError:
            os.rmdir(f"{path}/{name}")  # an empty folder, as of another release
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
