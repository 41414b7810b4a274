"""kcache's own C libraries, which an install builds from native/."""

import os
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
