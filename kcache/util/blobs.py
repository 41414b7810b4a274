"""Bytes that may be too many to hold in memory."""

import hashlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from kcache.util import text

CHUNK_BYTES = 1 << 20


class Blob:
    """Bytes in memory or in a file, which any thread may read by offset."""

    def __init__(
        self, size: int, read_at: Callable[[int, int], bytes], status: os.stat_result | None = None
    ) -> None:
        """`read_at` takes a start and an end. `status` is that of the file that was read."""
        self.size, self.status, self._read_at = size, status, read_at

    def read(self, start: int = 0, end: int | None = None) -> bytes:
        return self._read_at(start, self.size if end is None else min(end, self.size))

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        end = self.size if end is None else min(end, self.size)
        return (self.read(at, min(at + CHUNK_BYTES, end)) for at in range(start, end, CHUNK_BYTES))

    def sha256(self, start: int = 0) -> bytes:
        sha = hashlib.sha256()
        for chunk in self.chunks(start):
            sha.update(chunk)
        return sha.digest()


def of(data: bytes, status: os.stat_result | None = None) -> Blob:
    return Blob(len(data), lambda start, end: data[start:end], status)


def of_file(path: str, limit: int, is_streamed: bool) -> Blob:
    """Read a regular file of up to `limit` bytes. If `is_streamed`, keep a large one open instead.

    Raise OSError as `text.read_regular` does.
    """
    if not is_streamed:
        return of(*text.read_regular(path, limit))
    return _of_descriptor(*text.open_regular(path, limit))


def of_path(path: str) -> Blob:
    """Return a file's bytes without keeping it open. Each read may raise OSError."""

    def read_at(start: int, end: int) -> bytes:
        return text.read_regular(path, end, start_only=True)[0][start:]

    return Blob(os.stat(path).st_size, read_at)


def spooled(chunks: Iterable[bytes], folder: str | None = None) -> Blob:
    """Collect the chunks in memory, or if they are many, in a nameless file in `folder`."""
    import tempfile

    with tempfile.SpooledTemporaryFile(CHUNK_BYTES // 4, dir=folder) as file:
        size = sum(map(file.write, chunks))
        file.seek(0)
        if size <= CHUNK_BYTES // 4:
            return of(file.read())
        return of_temporary(file)


def of_temporary(file: IO[bytes]) -> Blob:
    """Return what has been written to a file, which may then be closed."""
    file.flush()
    return _of_descriptor(os.dup(file.fileno()), os.fstat(file.fileno()))


def _of_descriptor(fd: int, status: os.stat_result) -> Blob:
    blob = Blob(status.st_size, lambda start, end: os.pread(fd, max(0, end - start), start), status)
    weakref.finalize(blob, os.close, fd)
    return blob
