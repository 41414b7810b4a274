"""Which build of NVRTC or nvJitLink a file is, told without loading it."""

import hashlib
import os
import re
import struct

from kcache.tools import elf
from kcache.util.errors import NoCompilerError

_known: dict[tuple[int, ...], str] = {}  # by stamp, since finding the version takes milliseconds


def signature(library: str) -> tuple[int, ...]:
    """Changes when the file is replaced. Empty if it is gone."""
    try:
        status = os.stat(library)
    except OSError:
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


def of(library: str, title: str) -> str:
    if (now := signature(library)) not in _known:
        _known[now] = _read(library)
    return f"{title} {_known[now]}"


def release(name: str) -> tuple[int, ...]:
    """(12, 9) for "NVRTC 12.9.86", with or without its build, and for "12.9.1"."""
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
