"""A folder as an entry.

    folder       JSON: the `path` where it was written, its `folders`, and `files`, as in `File`
    files/PATH   each of its files

All folders share one request, so a pin's keys show which of its entries are folders, and a lookup
needs no index. A key covers the folder's name, its GPU and its content.
"""

import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from kcache.model import entryfile
from kcache.model.entry import Entry, Head, Header, Includes, Inputs, key_ending
from kcache.model.request import (
    FOLDER,
    HOST,
    Compiler,
    IncludeContext,
    Job,
    Request,
    content_digest,
    hashed,
)
from kcache.util import text, units
from kcache.util.errors import DamagedError, KcacheError

MOST_FILES = 100_000
MAX_BYTES = 1 << 30

REQUEST = Request("", (), HOST, FOLDER, framework=FOLDER)
KEY_ENDING = key_ending(REQUEST.digest, {})

_LEADING_OUTSIDE = re.compile(r"/\.{0,2}/|\0")


class File(NamedTuple):
    """What a folder's entry holds of a file, beside its bytes."""

    mode: int
    modified: int  # in nanoseconds, since build tools compare them
    names_the_folder: bool  # it is text with the folder's path, which a restore has to replace


class Contents:
    """The folder in an entry. Raise DamagedError if it is malformed, or would lead outside."""

    def __init__(self, entry: Entry) -> None:
        self._stored = entry.files
        with entryfile.as_damage("folder"):
            index = json.loads(entry.files[FOLDER])
            self._path = os.fsencode(index["path"])
            self.folders = list(map(str, index["folders"]))
            self.files = {k: File(int(m), int(t), n) for k, (m, t, n) in index["files"].items()}
            names = [*self.folders, *self.files]
            if len(names) > MOST_FILES or not set(self.folders) >= {
                name.rpartition("/")[0] for name in names if "/" in name
            }:
                raise ValueError("its list of files is impossible")
        if names and _LEADING_OUTSIDE.search(f"/{'/'.join(names)}/"):
            raise DamagedError("a path in it leads outside the folder")

    def read(self, name: str, path: str) -> bytes:
        """Return a file as the program would have written it in the folder `path`."""
        if (data := self._stored.get(f"files/{name}")) is None:
            raise DamagedError(f"it lacks its file {name!r}")
        moved = self.files[name].names_the_folder
        return data.replace(self._path, os.fsencode(path)) if moved else data


def job(name: str, arch: str, compiler: str, details: dict[str, str]) -> Job:
    request = replace(REQUEST, arch=arch)
    context = IncludeContext(tool=FOLDER, client=FOLDER)
    return Job(
        request, context, name, Compiler("", "", compiler), is_host_code=True, details=details
    )


def pack(path: str, real_path: str, described: Job, has_data: bool = False) -> Entry | None:
    """Return the folder at `path` as an entry, or None if it has no file.

    `real_path` is where `path` led before the program ran. Raise KcacheError if it is over a limit
    or leads outside, and OSError if it can't be read.
    """
    if os.path.realpath(path) != real_path:
        raise KcacheError("the program has made it a link, which leads outside it")
    found, size = {}, 0
    for name, status in _walk(real_path, "", ()):
        found[name] = status
        size += status.st_size if stat.S_ISREG(status.st_mode) else 0
        if len(found) > MOST_FILES or size > MAX_BYTES:
            raise KcacheError(
                f"it is over the limit of {MOST_FILES:,} files or {MAX_BYTES >> 30} GiB"
            )
    folders = [name for name, status in found.items() if stat.S_ISDIR(status.st_mode)]
    data = {
        name: text.read_regular(f"{path}/{name}", MAX_BYTES)[0]
        for name, status in found.items()
        if stat.S_ISREG(status.st_mode)
    }
    if not data:
        return None
    files = {
        name: File(found[name].st_mode & 0o777, found[name].st_mtime_ns, _names(content, path))
        for name, content in data.items()
    }
    # The files are listed as headers are, so that the key covers them and `diff` names them.
    digests = {
        k: content_digest(b"%d " % files[k].mode + v.replace(os.fsencode(path), b"\0"))
        for k, v in data.items()
    }
    listed = Includes(tuple(Header(k, v, True, n, n) for n, (k, v) in enumerate(digests.items())))
    details = {
        **described.details,
        "content": f"{units.count(len(data), 'file')} ({units.format_size(size)})",
    }
    variant = hashed(json.dumps([described.name, details["GPU"], folders, has_data]))
    head = Head.of(
        described._replace(details=details), listed, 0, variant=variant, has_data=has_data
    )
    index = json.dumps({"path": path, "folders": folders, "files": files}).encode()
    stored = {FOLDER: index} | {f"files/{name}": content for name, content in data.items()}
    entry = entryfile.create(head, Inputs(described.request, listed), stored)
    if entry.file.size > entryfile.MAX_BYTES:
        raise KcacheError(f"compressed, it is over the limit of {entryfile.MAX_BYTES >> 20} MiB")
    return entry


def _walk(root: str, below: str, above: tuple[str, ...]) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the relative path and the status of all below a folder, each folder before its files.

    A link counts as what it leads to, so that a restore never has to make one. `above` are the
    real paths of the folders that led here.
    """
    above += (os.path.realpath(f"{root}/{below}"),)
    for child in sorted(os.listdir(f"{root}/{below}")):
        status = os.lstat(path := f"{root}/{(name := below + child)}")
        if stat.S_ISLNK(status.st_mode):
            real = os.path.realpath(path)
            if real in above or not (real.startswith(f"{root}/") and os.path.exists(real)):
                raise KcacheError(f"its link {name} leads outside it, nowhere or in a circle")
            status = os.stat(real)
        if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
            raise KcacheError(f"{name} in it is a pipe, a socket or a device")
        if child != "__pycache__":  # which holds its paths in a form that can't be replaced
            yield name, status
            if stat.S_ISDIR(status.st_mode):
                yield from _walk(root, f"{name}/", above)


def _names(content: bytes, path: str) -> bool:
    """Return whether a file is text that holds `path`, and not as the start of a longer name."""
    with suppress(UnicodeError):
        spelled = os.fsencode(path)
        is_text = spelled in content and b"\0" not in content and bool(content.decode())
        return is_text and not re.search(re.escape(spelled) + rb"[\w.-]", content)
    return False
