"""Bundles: many entries in one reproducible, gzipped ustar archive.

    kcache-bundle.json   {"format": "kcache-bundle", "version": 3}; version 2 if it has a release
    release              the release's document, which lists exactly the files that follow
    entries/KEY          entry files, in order of key, and among them artifacts-v1/KEY
    SHA256               the checksum of all the members above, so that none can go missing

Version 1 is read too. It has its artifacts in the first member, in Base64, under "others".

The archive is parsed block by block and never extracted, so no name in it is used as a path.
"""

import base64
import gzip
import hashlib
import io
import json
import os
import re
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import IO, Any, NamedTuple

from kcache.model import stored
from kcache.model.stored import Stored
from kcache.store import releases
from kcache.store.files import BUCKET, BUCKETS, Address
from kcache.store.releases import Release
from kcache.util.errors import DamagedError, NewerFormatError

VERSION = 3
MAX_BYTES = 64 << 30

_WITH_A_RELEASE = 2  # a version
_FIRST, _RELEASE, _LAST = "kcache-bundle.json", "release", "SHA256"
_FOLDERS = {name: "entries" if name == BUCKET else name for name in BUCKETS}  # by bucket
_FILE = re.compile(r"([\w-]+)/([0-9a-f]{64})")
# gzip's checksum does not cover its header, so the header is compared with this constant.
_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
_BLOCK = tarfile.BLOCKSIZE


class Bundle(NamedTuple):
    """A bundle's content. `files` are pairs of a bucket's name and a file, in order of key."""

    release: Release | None
    files: Iterable[tuple[str, Stored]]


def is_bundle(path: str) -> bool:
    with suppress(OSError, EOFError, zlib.error, ValueError):
        if os.path.isfile(path):
            with gzip.open(path) as archive:
                return archive.read(len(_FIRST)) == _FIRST.encode()
    return False


def may_replace(path: str) -> bool:
    """Return whether an export may overwrite `path`: False for any file with other content."""
    return not os.path.isfile(path) or not os.path.getsize(path) or is_bundle(path)


def write(stream: IO[bytes], bundle: Bundle) -> None:
    sha = hashlib.sha256()
    with gzip.GzipFile("", "wb", compresslevel=6, fileobj=stream, mtime=0) as archive:

        def add(name: str, data: bytes) -> None:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.write(member.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-len(data) % _BLOCK))
            sha.update(name.encode() + hashlib.sha256(data).digest())

        version = _WITH_A_RELEASE if bundle.release else VERSION
        add(_FIRST, json.dumps({"format": "kcache-bundle", "version": version}).encode())
        if bundle.release:
            add(_RELEASE, bundle.release.encode())
        for bucket, file in bundle.files:
            add(f"{_FOLDERS[bucket]}/{file.key}", file.file)
        add(_LAST, sha.hexdigest().encode())
        archive.write(bytes(2 * _BLOCK))


def read(stream: IO[bytes]) -> Bundle:
    """Start to read a bundle. This, and iterating over its files, may raise DamagedError.

    Only the end shows that the bundle is whole, so use no file before `files` has ended.
    """
    members = _checksummed(stream)
    header = _header(*next(members, ("", b"")))
    if header["version"] != _WITH_A_RELEASE:
        try:
            others = [(name, base64.b64decode(x)) for name, x in header.get("others", {}).items()]
        except (ValueError, TypeError, AttributeError):
            raise DamagedError("its artifacts are malformed") from None
        return Bundle(None, _files(chain(others, members)))
    name, data = next(members, ("", b""))
    if name != _RELEASE:
        raise DamagedError("its release's document is missing")
    release = releases.decode(data)
    return Bundle(release, _listed_by(release, _files(members)))


def _files(members: Iterable[tuple[str, bytes]]) -> Iterator[tuple[str, Stored]]:
    buckets = {folder: BUCKETS[name] for name, folder in _FOLDERS.items()}
    for name, data in members:
        if not (match := _FILE.fullmatch(name)) or match[1] not in buckets:
            raise DamagedError(f"its member {name!r} is not an entry")
        bucket, key = buckets[match[1]], match[2]
        try:
            yield bucket.name, bucket.decode_foreign(data, key)
        except DamagedError as error:
            raise DamagedError(f"entry {key[:12]} is damaged ({error})") from None


def _listed_by(
    release: Release, files: Iterable[tuple[str, Stored]]
) -> Iterator[tuple[str, Stored]]:
    """Pass `files` on, and raise DamagedError unless they are exactly those of the release."""
    left = set(release.addresses())
    for bucket, file in files:
        if (bucket, Address.of(file)) not in left or not release.lists(bucket, file):
            raise DamagedError(f"its release does not list the entry {file.key[:12]}")
        left.remove((bucket, Address.of(file)))
        yield bucket, file
    if left:
        raise DamagedError(f"it lacks the entry {min(left)[1].key[:12]} of its release")


def _checksummed(stream: IO[bytes]) -> Iterator[tuple[str, bytes]]:
    """Yield each member but the last, and then check them against the checksum in that one."""
    sha, members = hashlib.sha256(), _members(stream)
    try:
        for name, data in members:
            if name == _LAST:
                if data == sha.hexdigest().encode() and next(members, None) is None:
                    return
                break
            yield name, data
            sha.update(name.encode() + hashlib.sha256(data).digest())
    except EOFError:
        raise DamagedError("it is cut short") from None
    except (zlib.error, OSError, tarfile.TarError) as error:
        raise DamagedError(str(error)) from None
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


def _members(stream: IO[bytes]) -> Iterator[tuple[str, bytes]]:
    start = stream.read(len(_GZIP_HEADER))
    buffered = io.BufferedReader(_PrefixedStream(start, stream))
    if not start.startswith(_GZIP_HEADER[:3]):
        raise DamagedError("it is not a kcache bundle")
    total = 0
    with gzip.GzipFile(fileobj=buffered) as archive:
        while any(block := archive.read(_BLOCK)):
            member = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
            if member.type != tarfile.REGTYPE:
                raise DamagedError(f"its member {member.name!r} is a link, or otherwise not a file")
            total += member.size + _BLOCK
            if not 0 <= member.size <= stored.MAX_BYTES or total > MAX_BYTES:
                raise DamagedError(
                    f"it unpacks beyond the limits of {stored.MAX_BYTES >> 20} MiB an entry"
                    f" and {MAX_BYTES >> 30} GiB in all"
                )
            yield member.name, archive.read(member.size)
            archive.read(-member.size % _BLOCK)
        # Reading to the very end also makes gzip check its checksum.
        if any(archive.read(tarfile.RECORDSIZE * 2)) or archive.read(1):
            raise DamagedError("something follows its end")
    if start != _GZIP_HEADER:
        raise DamagedError("it was altered, or packed again")


class _PrefixedStream(io.RawIOBase):
    """A stream that puts back the bytes already read from the start of a pipe."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
