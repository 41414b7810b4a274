"""Releases: a pin's name and the checksums of its files, in one document that can be signed.

    {"format": "kcache-release", "version": 1, "name": ..., "files": {"v2/REQUEST/KEY": ...}}
    ed25519 PUBLIC_KEY SIGNATURE    of the first line; absent if the release is unsigned
    sha256:CHECKSUM                 of the lines above

The signature is in the same file as the document, so that one upload publishes both.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from kcache.model.entry import Entry
from kcache.model.entryfile import checksum
from kcache.store import pins
from kcache.store.files import Address, Store
from kcache.store.folder import BUCKETS, SHARED
from kcache.util import text
from kcache.util.errors import DamagedError, NewerFormatError

VERSION = 1
FOLDER = "releases-v1"  # in a store's shared bucket, and in a remote
MAX_BYTES = 64 << 20  # over 300,000 files

_FORMAT = "kcache-release"
_FILE = re.compile(r"[\w.~%-]+\.release", re.ASCII)
_ROW = re.compile(r"[\w-]+/[0-9a-f]{64}/[0-9a-f]{64} [0-9a-f]{64}", re.ASCII)
_SIGNATURE = re.compile(rb"ed25519 ([0-9a-f]{64}) ([0-9a-f]{128})\n")


class Release(NamedTuple):
    """A release document. `signer` is only a claim until `Trust` has checked the signature."""

    name: str
    files: Mapping[str, str]  # the checksum of each file, by its `path`
    document: bytes  # the line that is signed
    signer: bytes = b""  # an Ed25519 public key
    signature: bytes = b""

    @classmethod
    def of(cls, name: str, files: Mapping[str, str]) -> "Release":
        listed = dict(sorted(files.items()))
        fields = {"format": _FORMAT, "version": VERSION, "name": name, "files": listed}
        return cls(name, listed, json.dumps(fields).encode() + b"\n")

    @property
    def keys(self) -> frozenset[str]:
        return frozenset(each.rpartition("/")[2] for each in self.files)

    def checksums(self) -> dict[Address, str]:
        """Return each file's checksum by its address, which has a bucket but names no build.

        Raise DamagedError for an unknown bucket.
        """
        rows = [(*each.split("/"), its_checksum) for each, its_checksum in self.files.items()]
        if unknown := {row[0] for row in rows}.difference(BUCKETS):
            raise NewerFormatError(f"it has files of the kind {min(unknown)!r}")
        return {Address(request, key, bucket): value for bucket, request, key, value in rows}

    def lists(self, entry: Entry) -> bool:
        """Return whether this very file, byte for byte, is part of the release."""
        return self.files.get(path(entry)) == checksum(entry)

    def encode(self) -> bytes:
        lines = self.document
        if self.signature:
            lines += f"ed25519 {self.signer.hex()} {self.signature.hex()}\n".encode()
        return lines + _last_line(lines)


def path(file: Entry | Address) -> str:
    """Return a file's name in a release, which is also its path in a remote."""
    request = file.request if isinstance(file, Address) else file.request_digest
    return f"{file.bucket}/{request}/{file.key}"


def decode(data: bytes) -> Release:
    """Parse a release file, without checking its signature. Raise DamagedError if it is bad."""
    if len(data) > MAX_BYTES:
        raise DamagedError(f"its document is over the limit of {MAX_BYTES >> 20} MiB")
    document = data[: data.find(b"\n") + 1]
    try:
        fields = json.loads(document)
        version = fields["version"] if fields["format"] == _FORMAT else None
    except (ValueError, KeyError, TypeError, RecursionError):
        version = None
    if isinstance(version, int) and version > VERSION:
        raise NewerFormatError(f"its document has format {version} and this kcache reads {VERSION}")
    if not is_intact(data):
        raise DamagedError("its document is cut short or altered")
    lines = data.removesuffix(data.splitlines(keepends=True)[-1])
    signed = _SIGNATURE.fullmatch(lines, len(document))
    if version != VERSION or not (signed or lines == document) or not _is_well_formed(fields):
        raise DamagedError("its document is malformed")
    signature = (bytes.fromhex(part.decode()) for part in (signed.groups() if signed else ()))
    return Release(fields["name"], fields["files"], document, *signature)


def is_intact(data: bytes) -> bool:
    """Return whether a release file's last line is the checksum of the others."""
    lines = data[: data.rfind(b"\n", 0, -1) + 1]
    return data == lines + _last_line(lines)


def _last_line(lines: bytes) -> bytes:
    return f"sha256:{hashlib.sha256(lines).hexdigest()}\n".encode()


def _is_well_formed(fields: Mapping[str, object]) -> bool:
    name, files = fields.get("name"), fields.get("files")
    if not (isinstance(name, str) and pins.is_valid_name(name) and isinstance(files, dict)):
        return False
    return all(_ROW.fullmatch(f"{each} {its_checksum}") for each, its_checksum in files.items())


def keep(store: Store, release: Release) -> str | None:
    """Save a release's document in a store, so that the store can serve as a signed layer.

    Return its path, or None if it was there already.
    """
    file = path_in(store, release)
    with suppress(DamagedError):
        if read(file) == release:
            with suppress(OSError):
                os.utime(file)
            return None
    store.write(file, release.encode(), durable=True)
    return file


def path_in(store: Store, release: Release) -> str:
    """Return a document's path. It follows from the content too, so that none replaces another."""
    digest = hashlib.sha256(release.encode()).hexdigest()[:16]
    return f"{store.shared}/{FOLDER}/{pins.quoted(release.name)}.{digest}.release"


def paths_in(store: Store) -> list[str]:
    """Return the paths of a store's release documents, newest first. [] if they can't be listed."""
    with suppress(OSError):
        names = filter(_FILE.fullmatch, os.listdir(folder := f"{store.shared}/{FOLDER}"))
        return sorted((f"{folder}/{name}" for name in names), key=_age)
    return []


def _age(file: str) -> float:
    with suppress(OSError):
        return -os.stat(file).st_mtime
    return 0


def read(file: str) -> Release:
    """Read a release document, or raise DamagedError."""
    try:
        return decode(text.read_regular(file, MAX_BYTES)[0])
    except OSError as error:
        raise DamagedError(f"its document can't be read: {error.strerror}") from None


def kept_in(store: Store) -> Iterator[Release]:
    """Yield a store's intact release documents, newest first."""
    for file in paths_in(store):
        with suppress(DamagedError):
            yield read(file)


def of_pin(kept: Iterable[Release], name: str, pin: pins.Pin) -> Release | None:
    """Return the release that a pin came with, if it is among `kept`, which are newest first.

    It has the pin's keys, and the pin's name unless `import --pin` gave another.
    """
    same = (release for release in kept if release.keys == pin.keys)
    return max(same, key=lambda x: (x.name == name, bool(x.signature)), default=None)


def drop_damaged(store: Store) -> None:
    for file in store.children(f"{SHARED}/{FOLDER}", _FILE):
        with suppress(OSError):
            try:
                decode(text.read_regular(file.path, MAX_BYTES, start_only=True)[0])
            except NewerFormatError:
                pass
            except DamagedError:
                os.unlink(file)
