"""For the drop-in: keep the C library from seeing a compile that has been counted already."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from kcache.ipc import run_state


@contextmanager
def unseen() -> Iterator[None]:
    """It holds for this thread alone."""
    if not (hook := run_state.hook_library()):
        yield
        return
    stand_aside = ctypes.CDLL(f"{os.path.dirname(hook)}/client.so").kcache_stand_aside
    stand_aside(1)
    try:
        yield
    finally:
        stand_aside(-1)
