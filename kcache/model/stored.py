"""What the files of every bucket have in common, and the checksummed frame around each."""

import hashlib
from typing import TYPE_CHECKING, Protocol

from kcache.util.errors import DamagedError

if TYPE_CHECKING:
    from kcache.model.entry import Provenance

MAX_BYTES = 256 << 20
BODY = 9 + 32  # the offset of a file's body, which follows its magic number and its SHA-256


class Stored(Protocol):
    """A decoded file of a store. Indexes, pins, releases and remotes need no more than this."""

    @property
    def request_digest(self) -> str: ...
    @property
    def key(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def defines(self) -> str: ...
    @property
    def arch(self) -> str: ...
    @property
    def emit(self) -> str: ...
    @property
    def source_digest(self) -> str: ...
    @property
    def compiler(self) -> str: ...
    @property
    def is_host_code(self) -> bool: ...
    @property
    def built(self) -> "Provenance": ...
    @property
    def file(self) -> bytes: ...


def framed(magic: bytes, body: bytes) -> bytes:
    return magic + hashlib.sha256(body).digest() + body


def check_frame(magic: bytes, data: bytes, kind: str) -> None:
    """Raise DamagedError unless `data` starts with `magic` and has the right checksum."""
    if not data.startswith(magic):
        raise DamagedError(f"not {kind}")
    if hashlib.sha256(memoryview(data)[BODY:]).digest() != data[len(magic) : BODY]:
        raise DamagedError("wrong checksum")


def checksum(stored: Stored) -> str:
    """Return the SHA-256 in a file's frame, which covers every byte after it.

    Decoding has verified it, so checking a file against a release needs no second pass of hashing.
    """
    return checksum_in(stored.file)


def checksum_in(start: bytes) -> str:
    """Return the checksum that a file claims, given its first `BODY` bytes or more."""
    return start[BODY - 32 : BODY].hex()
