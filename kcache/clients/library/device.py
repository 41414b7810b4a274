"""Select devices through CuPy, and turn CuPy's errors into LoadError."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from kcache.util.errors import INSTALL_HINT, LoadError


@cache
def cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise LoadError(f"loading a kernel needs CuPy ({error}); {INSTALL_HINT}") from None
    return cupy


def number(device: Any = None) -> int:
    """Return the number of `device`, an int or a `cupy.cuda.Device`, or of the current device."""
    if device is not None:
        return int(device)
    try:
        return int(cupy().cuda.runtime.getDevice())
    except RuntimeError as error:
        raise LoadError(f"no usable GPU: {error}") from None


@contextmanager
def current(device: int) -> Iterator[None]:
    """Make a device's context current for this block, even on a thread that has none yet."""
    runtime, before = cupy().cuda.runtime, number()
    with translated(f"can't use device {device}"):
        runtime.setDevice(device)
    try:
        yield
    finally:
        runtime.setDevice(before)


@contextmanager
def translated(what: str) -> Iterator[None]:
    """Turn any RuntimeError in the block into a LoadError whose message starts with `what`."""
    try:
        yield
    except RuntimeError as error:  # the base of CuPy's driver and runtime errors
        raise LoadError(f"{what}: {error}") from None
