"""Faults of a store's or a layer's folder that `run` and `doctor` both report."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

from kcache.store import old_formats

BUCKETS = ("v2", *old_formats.BUCKETS)  # as in folder.py, which `kcache run` need not import


def layer_fault(layer: str) -> str:
    """Return why a layer can't be used, or "" if it can."""
    try:
        os.stat(f"{layer}/.")
        buckets = list(filter(os.path.exists, (f"{layer}/{name}" for name in BUCKETS)))
        for folder in (*buckets, *(f"{bucket}/entries" for bucket in buckets)):
            with suppress(FileNotFoundError):
                os.scandir(folder).close()
    except OSError as error:
        return f"the layer {layer} can't be read: {error.strerror}"
    return "" if buckets else f"the layer {layer} holds no store"


def ownership_warnings(roots: Iterable[str]) -> Iterator[str]:
    """Yield a warning for each store that another ordinary user owns, and anyone can write to."""
    for root in roots:
        for folder in (root, *(f"{root}/{name}" for name in BUCKETS)):
            with suppress(OSError):
                status = os.stat(folder)
                if status.st_uid not in (0, os.geteuid()) and status.st_mode & stat.S_IWOTH:
                    yield (
                        f"{folder} belongs to the user {status.st_uid} and anyone can write to it,"
                        " so they decide what runs; use a folder of your own"
                    )
                    break
