"""Bundles: many entries in one reproducible, gzipped ustar archive.

    kcache-bundle.json   {"format": "kcache-bundle", "version": 1}
    entries/KEY          entry files, in order of key
    SHA256               the checksum of all the members above, so that none can go missing

The archive is parsed block by block and never extracted, so no name in it is used as a path.
"""

import gzip
import hashlib
import io
import json
import os
import re
import tarfile
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from kcache.model import entryfile
from kcache.store.files import Address, Store
from kcache.store.usage import UsageLog
from kcache.util.errors import DamagedError, KcacheError

VERSION = 1
MAX_BYTES = 64 << 30

_FIRST, _LAST = "kcache-bundle.json", "SHA256"
_ENTRY = re.compile(r"entries/([0-9a-f]{64})")
# gzip's checksum does not cover its header, so the header is compared with this constant.
_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
_BLOCK = tarfile.BLOCKSIZE


class Imported(NamedTuple):
    """The numbers of entries that an import added and skipped."""

    imported: int
    present: int  # already in the store


def may_replace(path: str) -> bool:
    """Return whether an export may overwrite `path`: False for any file with other content."""
    if not os.path.isfile(path) or not os.path.getsize(path):
        return True
    with suppress(OSError, EOFError, zlib.error), gzip.open(path) as archive:
        return archive.read(len(_FIRST)) == _FIRST.encode()
    return False


def write(stream: IO[bytes], entries: Iterable[tuple[str, bytes]]) -> None:
    """Write a bundle. `entries` are pairs of a key and an entry file, sorted by key."""
    sha = hashlib.sha256()
    with gzip.GzipFile("", "wb", compresslevel=6, fileobj=stream, mtime=0) as archive:

        def add(name: str, data: bytes) -> None:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.write(member.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-len(data) % _BLOCK))
            sha.update(name.encode() + hashlib.sha256(data).digest())

        add(_FIRST, json.dumps({"format": "kcache-bundle", "version": VERSION}).encode())
        for key, data in entries:
            add(f"entries/{key}", data)
        add(_LAST, sha.hexdigest().encode())
        archive.write(bytes(2 * _BLOCK))


def read(stream: IO[bytes], store: Store) -> Imported:
    """Import a bundle into the store, replacing any damaged copies of its entries.

    The whole bundle is checked first, so a bad one raises KcacheError and imports nothing. A
    failure to write also raises KcacheError, but the entries that were imported before it stay.
    """
    usage_log = UsageLog(store)
    imported = present = 0
    try:
        store.make_folder(f"{store.base}/tmp")
        with tempfile.TemporaryFile(dir=f"{store.base}/tmp") as spool:
            for data in _checked_entries(stream):
                spool.write(len(data).to_bytes(8, "little") + data)
            spool.seek(0)
            while size := int.from_bytes(spool.read(8), "little"):
                entry = entryfile.decode(spool.read(size))
                if _is_intact(store, address := Address.of(entry)):
                    present += 1
                else:
                    store.publish(address, entry.file)
                    usage_log.published(address)
                    imported += 1
    except (DamagedError, EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError) as error:
        problem = "it is cut short" if isinstance(error, EOFError) else str(error)
        raise KcacheError(f"refusing the bundle: {problem}. Nothing was imported.") from None
    except OSError as error:
        raise KcacheError(f"can't import into {store.root}: {error.strerror}") from None
    finally:
        usage_log.flush()
    return Imported(imported, present)


def _is_intact(store: Store, address: Address) -> bool:
    try:
        return store.read(address) is not None
    except DamagedError:
        return False


def _checked_entries(stream: IO[bytes]) -> Iterator[bytes]:
    sha, members = hashlib.sha256(), _members(stream)
    for number, (name, data) in enumerate(members):
        if number == 0:
            _check_version(name, data)
        elif match := _ENTRY.fullmatch(name):
            try:
                entryfile.decode_foreign(data, match[1])
            except DamagedError as error:
                raise DamagedError(f"entry {match[1][:12]} is damaged ({error})") from None
            yield data
        elif name != _LAST:
            raise DamagedError(f"its member {name!r} is not an entry")
        elif data == sha.hexdigest().encode() and next(members, None) is None:
            return
        else:
            break
        sha.update(name.encode() + hashlib.sha256(data).digest())
    raise DamagedError("members were added, removed or changed")


def _check_version(name: str, data: bytes) -> None:
    try:
        version = json.loads(data)["version"] if name == _FIRST else None
    except (ValueError, KeyError, TypeError, RecursionError):
        version = None
    if not isinstance(version, int):
        raise DamagedError("it is not a kcache bundle")
    if version != VERSION:
        problem = f"it has format {version} and this kcache reads {VERSION}"
        raise DamagedError(f"{problem}; upgrade kcache")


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
            if not 0 <= member.size <= entryfile.MAX_BYTES or total > MAX_BYTES:
                raise DamagedError(
                    f"it unpacks beyond the limits of {entryfile.MAX_BYTES >> 20} MiB an entry"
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
