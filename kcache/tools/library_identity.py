"""Identify the build of an NVRTC or nvJitLink library without loading it."""

import hashlib
import os
import re
import struct

from kcache.tools import elf
from kcache.util.errors import NoCompilerError

_known: dict[tuple[int, ...], str] = {}  # by file signature, since reading takes milliseconds


def signature(library: str) -> tuple[int, ...]:
    """Return a value that changes when the file is replaced, or () if the file is gone."""
    try:
        status = os.stat(library)
    except OSError:
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


def of(library: str, title: str) -> str:
    """Return the identity of the library at this path, such as "NVRTC 12.9.86 (build 1f0c...)".

    `title` is its first word. Raise NoCompilerError if the file can't be read as a library.
    """
    if (now := signature(library)) not in _known:
        _known[now] = _read(library)
    return f"{title} {_known[now]}"


def release(name: str) -> tuple[int, ...]:
    """Return (major, minor) from a version or a compiler's identity, or () if it has no number.

    "12.9.1" and "NVRTC 12.9.86 (build 1f0c...)" both give (12, 9).
    """
    return tuple(map(int, re.findall(r"\d+", name.partition(" (")[0])[:2]))


def _read(library: str) -> str:
    try:
        with elf.mapped(library) as file:
            build = file.content(".note.gnu.build-id")[16:].hex()
            version = file.search(".rodata", elf.CUDA_VERSION)
        if not build:
            with open(library, "rb") as stream:
                build = hashlib.file_digest(stream, "sha256").hexdigest()[:40]
    except (OSError, ValueError, LookupError, struct.error) as error:
        raise NoCompilerError(f"can't read {library}: {error}; reinstall it") from None
    return f"{version or 'of unknown version'} (build {build})"
