"""Find shared libraries without loading them: kcache's own, from native/, and the system's."""

import os
import re
from contextlib import suppress
from functools import cache
from typing import Any

FOLDER = f"{os.path.dirname(os.path.dirname(os.path.abspath(__file__)))}/lib"


def path(name: str) -> str:
    """Return the path of kcache's own library `name`.so for this CPU architecture.

    Return "" on an unsupported architecture, and in a source tree that was never installed.
    """
    library = f"{FOLDER}/{os.uname().machine}/{name}.so"
    return library if os.path.exists(library) else ""


@cache
def libc() -> Any:
    """Return the C library, which every process has loaded, as a `ctypes.CDLL`."""
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def for_preloading(name: str) -> str:
    """Return a path for LD_PRELOAD to kcache's library `name`.so, or "" if there is none.

    The path goes through /proc, because LD_PRELOAD treats spaces and colons as separators. So it is
    valid only while this process lives.
    """
    return path(name) and f"/proc/{os.getpid()}/fd/{_opened(path(name))}"


@cache
def _opened(library: str) -> int:
    return os.open(library, os.O_RDONLY)


def find_installed(name: str) -> str:
    """Return a library's path from LD_LIBRARY_PATH or the loader's cache, or "" if not found."""
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    paths = [os.path.abspath(f"{folder}/{name}") for folder in folders]
    with suppress(OSError), open("/etc/ld.so.cache", "rb") as file:
        pattern = rb"\0(/[^\0]*/%s)(?=\0)" % re.escape(os.fsencode(name))
        paths += map(os.fsdecode, re.findall(pattern, file.read()))
    return next(filter(os.path.isfile, paths), "")


def cuda_root(library: str) -> str:
    """Guess a library's CUDA root from its real path, ROOT/[targets/ARCH/]FOLDER/FILE."""
    return re.sub(r"(/targets/[^/]+)?/[^/]+/[^/]+$", "", os.path.realpath(library))
