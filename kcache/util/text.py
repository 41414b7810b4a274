"""Read text files, and convert text to the canonical form that is hashed and compiled."""

import codecs
import errno
import json
import os
import re
import stat
from functools import lru_cache
from typing import Any

from kcache.util.errors import UsageError

MAX_BYTES = 64 << 20

# NVRTC ignores carriage returns before a line feed, even in a raw string, and no others.
_LINE_END = r"(?<!\r)\r++\n"
_RAW_STRING = rb'R"[^\s()\\]{0,16}\('
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]"


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def decode(data: bytes) -> str:
    """Decode UTF-8 losslessly: `encode` restores invalid bytes, as in a Latin-1 comment."""
    return data.decode("utf-8", "surrogateescape")


def to_path(spelling: str) -> str:
    """Convert a file name in a source to a Python path. They differ if the locale is not UTF-8."""
    return spelling if spelling.isascii() else os.fsdecode(encode(spelling))


def from_path(path: str) -> str:
    return path if path.isascii() else decode(os.fsencode(path))


def printable(text: str) -> str:
    """Escape surrogates and control characters, except tab and newline, for a terminal."""
    return re.sub(_CONTROL, lambda match: _escaped(ord(match[0])), text)


def _escaped(code: int) -> str:
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def canonical(data: bytes, name: str) -> bytes:
    """Return a file's bytes with LF line ends, no byte-order mark, and UTF-16 or -32 as UTF-8.

    Raise UsageError if they are not text. `name` is only for that message.
    """
    if b"\0" in data:
        data = _narrowed(data, name)
    while data.startswith(codecs.BOM_UTF8):
        data = data[3:]
    if b"\r" not in data:
        return data
    if b"\n" not in data and not re.search(_RAW_STRING, data):  # as classic Mac OS saved text
        return data.replace(b"\r", b"\n")
    return re.sub(_LINE_END.encode(), b"\n", data)


def canonical_string(content: str, name: str) -> str:
    """Return a source string with CRLF as LF and no byte-order mark; the same object if unchanged.

    Raise UsageError, calling it `name`, if it is too large, holds a NUL or can't be encoded.
    """
    if len(content if content.isascii() else checked(content, name)) > MAX_BYTES:
        raise UsageError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB")
    if "\0" in content:
        raise UsageError(f"{name} holds a NUL character")
    content = content.lstrip("\ufeff")
    return re.sub(_LINE_END, "\n", content) if "\r" in content else content


def checked(content: str, name: str) -> bytes:
    """Like `encode`, but raise UsageError, calling the text `name`, if it can't be encoded."""
    try:
        return encode(content)
    except UnicodeError as error:
        raise UsageError(f"{name} is not valid Unicode: {error}") from None


def _narrowed(data: bytes, name: str) -> bytes:
    """Convert UTF-16 or UTF-32 to UTF-8. Raise UsageError if the data is not text."""
    from json import detect_encoding  # which goes by a byte-order mark, or by where the zeros are

    if not (encoding := detect_encoding(data)).startswith("utf-8"):
        try:
            data = data.decode(encoding).encode()
        except UnicodeError:
            raise UsageError(f"{name} is broken {encoding.upper()}; save it as UTF-8") from None
    if b"\0" in data:
        raise UsageError(f"{name} holds a NUL byte, so it is not a text file")
    return data


def open_regular(path: str, limit: int | None) -> tuple[int, os.stat_result]:
    """Open a regular file of at most `limit` bytes, and return its descriptor and its status.

    Anything else, such as a FIFO, raises OSError without blocking.
    """
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise OSError(0, f"Is {kind}, not a file")
        if limit is not None and status.st_size > limit:
            raise OSError(errno.EFBIG, f"Is larger than the limit of {limit >> 20:,} MiB")
    except BaseException:
        os.close(fd)
        raise
    return fd, status


def read_regular(
    path: str, limit: int = MAX_BYTES, start_only: bool = False
) -> tuple[bytes, os.stat_result]:
    """Return a file's bytes, and its status from before they were read. See `open_regular`.

    With `start_only`, a file over `limit` bytes is cut short and not refused.
    """
    fd, status = open_regular(path, None if start_only else limit)
    try:
        wanted = min(status.st_size, limit)
        data = os.read(fd, wanted)
        while len(data) < wanted and (more := os.read(fd, wanted - len(data))):
            data += more
        return data, status
    finally:
        os.close(fd)


def read(path: str) -> str:
    """Return a text file's content as `canonical` converts it. Raise UsageError on failure."""
    try:
        return decode(canonical(read_regular(path)[0], path))
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    except ValueError:
        raise UsageError(f"{path!r} is not a possible file name") from None


def read_toml(path: str) -> dict[str, Any]:
    """Parse a TOML file, whose comments may be in any encoding. Raise UsageError on failure."""
    import tomllib

    try:
        document = tomllib.loads(read(path))
        json.dumps(document, ensure_ascii=False, default=str).encode()
        return document
    except UnicodeError:
        raise UsageError(f"{path} has a value that is not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:  # also for a number of thousands of digits
        raise UsageError(f"{path} is not valid TOML: {error}") from None


@lru_cache(256)
def absolute(path: str, base: str) -> str:
    """Return `path` as an absolute path, starting at `base` if it is relative.

    `..` is kept, since after a symbolic link it does not cancel the previous component.
    """
    parts = os.path.join(base, path).split("/")
    return "/" + "/".join(part for part in parts if part not in ("", "."))
