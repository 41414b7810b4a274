"""Text files as editors save them, turned into the one form that is hashed and compiled."""

import codecs
import os
import stat
from functools import lru_cache
from typing import Any

from kcache.errors import UsageError

MAX_BYTES = 64 << 20

_WIDE_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def decode(data: bytes) -> str:
    """Lossless: bytes that are not UTF-8, as in a Latin-1 comment, come back from `encode`."""
    return data.decode("utf-8", "surrogateescape")


def canonical(data: bytes, name: str) -> bytes:
    """`data` with no byte-order mark and LF line ends, and as UTF-8 if it was UTF-16 or -32."""
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB")
    if b"\0" in data:
        data = _narrowed(data, name)
    while data.startswith(codecs.BOM_UTF8):
        data = data[3:]
    if b"\r" in data:
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data


def _narrowed(data: bytes, name: str) -> bytes:
    encoding = next((codec for mark, codec in _WIDE_MARKS if data.startswith(mark)), None)
    if encoding is None:  # unmarked UTF-16 starts with ASCII, so every other byte is zero
        start = data[:16]
        encoding = "utf-16-be" if not any(start[::2]) else None
        encoding = "utf-16-le" if not any(start[1::2]) else encoding
    if encoding:
        try:
            data = data.decode(encoding).encode()
        except UnicodeError:
            raise UsageError(f"{name} is broken {encoding.upper()}; save it as UTF-8") from None
    if b"\0" in data:
        raise UsageError(f"{name} holds a NUL byte, so it is not a text file")
    return data


def read_regular(path: str, limit: int = MAX_BYTES) -> tuple[bytes, tuple[int, int]]:
    """Up to `limit + 1` bytes of a regular file, and its identity. Never waits on a FIFO."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise OSError(0, f"Is {kind}, not a file")
        wanted = min(status.st_size, limit + 1)
        data = os.read(fd, wanted)
        while len(data) < wanted and (more := os.read(fd, wanted - len(data))):
            data += more
        return data, (status.st_dev, status.st_ino)
    finally:
        os.close(fd)


def read(path: str) -> str:
    """The canonical text of a file that the user named."""
    try:
        return decode(canonical(read_regular(path)[0], path))
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    except ValueError:
        raise UsageError(f"{path!r} is not a possible file name") from None


def read_toml(path: str) -> dict[str, Any]:
    import tomllib

    data = encode(read(path))
    try:
        document = data.decode()
    except UnicodeError:
        document = data.decode("cp1252", "replace")
    try:
        return tomllib.loads(document)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


@lru_cache(256)
def absolute(path: str, base: str) -> str:
    """`path` seen from `base`. `..` stays, since past a link it is not the parent that it seems."""
    parts = os.path.join(base, path).split("/")
    return "/" + "/".join(part for part in parts if part not in ("", "."))
