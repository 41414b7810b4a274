"""Installed Python packages: which folders belong to them, and which release each is.

importlib.metadata takes longer to import than all of a program's hits take, so releases are read
from the names of the folders that installers leave.
"""

import glob
import json
import os
import re
import sys
from contextlib import suppress
from functools import cache, lru_cache
from typing import NamedTuple


def files(pattern: str, among: list[str] | None = None) -> list[str]:
    """Return the matches of a glob in the folders `among`, or in sys.path's site-packages."""
    sites = among or [folder for folder in sys.path if folder.endswith("-packages")]
    return [path for each in sites for path in glob.glob(f"{glob.escape(each)}/{pattern}")]


@lru_cache(256)
def is_installed(folder: str) -> bool:
    """Return whether a folder belongs to an installed package or to conda's headers.

    A package that was installed in editable mode, or as a link, counts as the user's own code.
    """
    prefix = os.path.realpath(sys.prefix)
    if "-packages/" not in folder and not folder.startswith((sys.prefix, prefix)):
        return False
    real = os.path.realpath(folder)
    for site in (os.path.realpath(path) for path in sys.path if path.endswith("-packages")):
        if real.startswith(f"{site}/"):
            return real[len(site) + 1 :].partition("/")[0] not in _editable(site)
    is_conda = os.path.isdir(f"{prefix}/conda-meta")
    return is_conda and f"{real}/".startswith((f"{prefix}/include/", f"{prefix}/targets/"))


@cache
def _editable(site: str) -> set[str]:
    """Return the names in `site` that belong to editable packages.

    Some build systems keep copies of an editable package's files there.
    """
    names: set[str] = set()
    for origin in glob.glob(f"{glob.escape(site)}/*.dist-info/direct_url.json"):
        with suppress(OSError, ValueError, LookupError, TypeError), open(origin, "rb") as file:
            if json.load(file)["dir_info"]["editable"]:
                with open(f"{os.path.dirname(origin)}/RECORD", errors="replace") as record:
                    names.update(line.partition("/")[0] for line in record)
    return names


_METADATA = re.compile(r"([^-]+)-([^-]+)(?:-py[\d.]+)?\.(?:dist|egg)-info")


class Release(NamedTuple):
    """An installed package. Its name is normalised: lower case, with - for _ and for a dot."""

    name: str
    version: str
    metadata: str  # the path of its .dist-info or .egg-info


def release_named(folder: str, name: str) -> Release | None:
    return _installed(folder).get(_normalised(name))


def release_providing(folder: str, file: str) -> Release | None:
    """Return the release in `folder` that provides `file`, a path relative to it, or None.

    A release named after the file's top-level module is assumed to, without reading its RECORD.
    """
    module = _normalised(file.partition("/")[0].removesuffix(".py"))
    releases = _installed(folder)
    if module in releases or not releases:
        return releases.get(module)
    return _with_record_of(folder, file, _modified(folder))


@lru_cache(256)
def _with_record_of(folder: str, file: str, as_of: int) -> Release | None:
    """Return the release whose RECORD lists `file`, or None. `as_of` is the folder's mtime.

    An installer writes a file and its metadata together, so the closest in time is tried first.
    """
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
    """Return a folder's releases by name. `_as_of`, its mtime, only keeps the cache fresh."""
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
