"""Bundles: many entries in one reproducible, gzipped ustar archive.

kcache-bundle.json   {"format": "kcache-bundle", "version": 3}
release              any release's document, which lists exactly the files that follow
entries/KEY          entry files, in order of key
SHA256               the checksum of all the members above, so that none can go missing
"""

import gzip
import hashlib
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import IO, Any, NamedTuple

from kcache.model.entry import Entry
from kcache.store import archive, releases
from kcache.store.files import Address, decode_foreign
from kcache.store.old_formats import entries as old_entries
from kcache.store.releases import Release
from kcache.util import blobs
from kcache.util.blobs import Blob
from kcache.util.errors import DamagedError, NewerFormatError

VERSION = 3

_FIRST, _RELEASE, _LAST = "kcache-bundle.json", "release", "SHA256"
_FILE = re.compile(r"[\w-]+/([0-9a-f]{64})")
# gzip's checksum does not cover its header, so the header is compared with this constant.
_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
_NO_MEMBER = ("", blobs.of(b""))


class Bundle(NamedTuple):
    """A bundle's content. Its entries are in order of key."""

    release: Release | None
    files: Iterable[Entry]


def is_bundle(path: str) -> bool:
    with suppress(OSError, EOFError, zlib.error, ValueError):
        if os.path.isfile(path):
            with gzip.open(path) as unzipped:
                return unzipped.read(len(_FIRST)) == _FIRST.encode()
    return False


def may_replace(path: str) -> bool:
    """Return whether an export may overwrite `path`: False for any file with other content."""
    return not os.path.isfile(path) or not os.path.getsize(path) or is_bundle(path)


def write(stream: IO[bytes], bundle: Bundle) -> None:
    sha = hashlib.sha256()
    with archive.zipping(stream) as put:

        def add(name: str, file: Blob) -> None:
            for chunk in archive.member(name, file):
                put(chunk)
            sha.update(_digest(name, file))

        add(_FIRST, blobs.of(json.dumps({"format": "kcache-bundle", "version": VERSION}).encode()))
        if bundle.release:
            add(_RELEASE, blobs.of(bundle.release.encode()))
        for entry in bundle.files:
            add(f"entries/{entry.key}", entry.file)
        add(_LAST, blobs.of(sha.hexdigest().encode()))
        put(archive.END)


def read(stream: io.BufferedReader, scratch: str | None = None) -> Bundle:
    """Start to read a bundle. This, and iterating over its files, may raise DamagedError.

    Only the end shows that the bundle is whole, so use no file before `files` has ended. A large
    file waits in the folder `scratch`.
    """
    members = _checksummed(stream, scratch)
    name, first = next(members, _NO_MEMBER)
    in_header = old_entries.members_in(_header(name, first.read()))
    if (second := next(members, _NO_MEMBER))[0] != _RELEASE:
        return Bundle(None, _entries(chain(in_header, [second] if second[0] else [], members)))
    release = releases.decode(second[1].read())
    return Bundle(release, _listed_by(release, _entries(members)))


def _entries(members: Iterable[tuple[str, Blob]]) -> Iterator[Entry]:
    for name, file in members:
        if not (match := _FILE.fullmatch(name)):
            raise DamagedError(f"its member {name!r} is not an entry")
        try:
            yield decode_foreign(file, match[1])
        except DamagedError as error:
            raise DamagedError(f"entry {match[1][:12]} is damaged ({error})") from None


def _listed_by(release: Release, entries: Iterable[Entry]) -> Iterator[Entry]:
    """Pass `entries` on, and raise DamagedError unless they are exactly those of the release."""
    left = {address.entry for address in release.checksums()}
    for entry in entries:
        if Address.of(entry) not in left or not release.lists(entry):
            raise DamagedError(f"its release does not list the entry {entry.key[:12]}")
        left.remove(Address.of(entry))
        yield entry
    if left:
        raise DamagedError(f"it lacks the entry {min(left).key[:12]} of its release")


def _digest(name: str, file: Blob) -> bytes:
    return name.encode(errors="replace") + file.sha256()


def _checksummed(stream: io.BufferedReader, scratch: str | None) -> Iterator[tuple[str, Blob]]:
    """Yield each member but the last, and then check them against the checksum in that one."""
    sha, members = hashlib.sha256(), _members(stream, scratch)
    for name, file in members:
        if name == _LAST:
            if file.read(0, 99) == sha.hexdigest().encode() and next(members, None) is None:
                return
            break
        yield name, file
        sha.update(_digest(name, file))
    raise DamagedError("members were added, removed or changed")


def _header(name: str, data: bytes) -> dict[str, Any]:
    try:
        header: dict[str, Any] = json.loads(data)
        version = header["version"] if name == _FIRST else None
    except (ValueError, KeyError, TypeError, RecursionError):
        version = None
    if not isinstance(version, int) or version < 1:
        raise DamagedError("it is not a kcache bundle")
    if version > VERSION:
        raise NewerFormatError(f"it has format {version} and this kcache reads {VERSION}")
    return header


def _members(stream: io.BufferedReader, scratch: str | None) -> Iterator[tuple[str, Blob]]:
    start = stream.peek(len(_GZIP_HEADER))[: len(_GZIP_HEADER)]
    if not (start and _GZIP_HEADER.startswith(start[:3])):
        raise DamagedError("it is not a kcache bundle")
    for name, file in archive.members(stream, scratch):
        if not file:
            raise DamagedError(f"its member {name!r} is a link, or otherwise not a file")
        yield name, file
    if not _GZIP_HEADER.startswith(start):
        raise DamagedError("it was altered, or packed again")
