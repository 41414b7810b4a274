"""Identify the build of a compiler's library or program without loading it."""

import hashlib
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from kcache.tools import elf
from kcache.util.errors import NoCompilerError

_WHOLE_BYTES, _SAMPLES, _SAMPLE_BYTES = 2 << 20, 64, 4096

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
        with _reading(library) as file:
            version = file.search(".rodata", elf.CUDA_VERSION) or "of unknown version"
        _known[now] = f"{version} (build {build_of(library)})"
    return f"{title} {_known[now]}"


def release(name: str) -> tuple[int, ...]:
    """Return (major, minor) from a version or a compiler's identity, or () if it has no number.

    "12.9.1" and "NVRTC 12.9.86 (build 1f0c...)" both give (12, 9).
    """
    return tuple(map(int, re.findall(r"\d+", name.partition(" (")[0])[:2]))


def fingerprint(path: str) -> str:
    """Hash a small file whole, and identify a large one by its size and evenly spaced samples.

    Samples are enough, since any new build shifts a program's code. CUDA's programs have no build
    id, and hashing 200 MB would slow the start of every user's program.
    """
    with open(path, "rb", buffering=0) as file:
        if (size := os.fstat(file.fileno()).st_size) <= _WHOLE_BYTES:
            return hashlib.sha256(file.readall()).hexdigest()
        offsets = ((size - _SAMPLE_BYTES) * n // (_SAMPLES - 1) for n in range(_SAMPLES))
        samples = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets)
    return f"{size} {hashlib.sha256(samples).hexdigest()}"


def build_of(library: str) -> str:
    """Return a library's build id, or else its hash. Raise NoCompilerError as `of` does."""
    with _reading(library) as file:
        if build := file.content(".note.gnu.build-id")[16:].hex():
            return build
        with open(library, "rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()[:40]


@contextmanager
def _reading(library: str) -> Iterator[elf.Elf]:
    try:
        with elf.mapped(library) as file:
            yield file
    except (OSError, ValueError, LookupError, struct.error) as error:
        raise NoCompilerError(f"can't read {library}: {error}; reinstall it") from None
