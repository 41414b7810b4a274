"""For the drop-in: keep the C library from seeing a compile that has been counted already."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from kcache.support import run_link


@contextmanager
def unseen() -> Iterator[None]:
    """It holds for this thread alone."""
    audit = run_link.audit_library()
    stand_aside = (
        ctypes.CDLL(f"{audit.rpartition('/')[0]}/client.so").kcache_stand_aside if audit else int
    )
    stand_aside(1)
    try:
        yield
    finally:
        stand_aside(-1)
