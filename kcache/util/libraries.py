"""Find shared libraries without loading them: kcache's own, from native/, and the system's."""

import os
import re
from contextlib import suppress
from functools import cache

FOLDER = f"{os.path.dirname(os.path.dirname(os.path.abspath(__file__)))}/lib"


def path(name: str) -> str:
    """Empty on another kind of machine, and in a source tree that was never installed."""
    library = f"{FOLDER}/{os.uname().machine}/{name}.so"
    return library if os.path.exists(library) else ""


def for_preloading(name: str) -> str:
    """Return a path that holds while this process lives, and has no space or colon in it.

    LD_PRELOAD takes either for a separator.
    """
    return path(name) and f"/proc/{os.getpid()}/fd/{_opened(path(name))}"


@cache
def _opened(library: str) -> int:
    return os.open(library, os.O_RDONLY)


def find_installed(name: str) -> str:
    """Empty if it would find none."""
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    paths = [os.path.abspath(f"{folder}/{name}") for folder in folders]
    with suppress(OSError), open("/etc/ld.so.cache", "rb") as file:
        pattern = rb"\0(/[^\0]*/%s)(?=\0)" % re.escape(os.fsencode(name))
        paths += map(os.fsdecode, re.findall(pattern, file.read()))
    return next(filter(os.path.isfile, paths), "")


def cuda_root(library: str) -> str:
    """The folder of the CUDA installation that it belongs to."""
    return re.sub(r"(/targets/[^/]+)?/[^/]+/[^/]+$", "", os.path.realpath(library))
