"""Which release of a package is installed in a folder.

importlib.metadata takes longer to import than all of a program's hits take, so this goes by the
names of the folders that installers leave.
"""

import os
import re
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

_METADATA = re.compile(r"([^-]+)-([^-]+)(?:-py[\d.]+)?\.(?:dist|egg)-info")


class Release(NamedTuple):
    """An installed package, named as pip would name it."""

    name: str
    version: str
    metadata: str  # the folder in which its installer describes it


def named(folder: str, name: str) -> Release | None:
    return _installed(folder).get(_normalised(name))


def providing(folder: str, file: str) -> Release | None:
    """The release that installed `file`, whose path starts at `folder`."""
    module = _normalised(file.partition("/")[0].removesuffix(".py"))
    releases = _installed(folder)
    if module in releases or not releases:
        return releases.get(module)
    return _with_record_of(folder, file, _modified(folder))


@lru_cache(256)
def _with_record_of(folder: str, file: str, as_of: int) -> Release | None:
    """For a package that has another name than its module. Both were written at the same time."""
    releases, written = _listed(folder, as_of), _modified(f"{folder}/{file}")
    for release in sorted(releases.values(), key=lambda r: abs(_modified(r.metadata) - written)):
        with suppress(OSError), open(f"{release.metadata}/RECORD", "rb") as record:
            if os.fsencode(f"\n{file},") in b"\n" + record.read():
                return release
    return None


def _installed(folder: str) -> dict[str, Release]:
    return _listed(folder, _modified(folder))


@lru_cache(64)
def _listed(folder: str, _as_of: int) -> dict[str, Release]:
    found: dict[str, Release] = {}
    with suppress(OSError, ValueError):
        for match in filter(None, map(_METADATA.fullmatch, os.listdir(folder))):
            release = Release(_normalised(match[1]), match[2], f"{folder}/{match[0]}")
            rival = found.setdefault(release.name, release)  # `pip --target` leaves old ones
            if rival is not release and _modified(rival.metadata) < _modified(release.metadata):
                found[release.name] = release
    return found


def _normalised(name: str) -> str:
    return name.lower().replace("_", "-").replace(".", "-")


def _modified(path: str) -> int:
    with suppress(OSError, ValueError):
        return os.stat(path).st_mtime_ns
    return 0
