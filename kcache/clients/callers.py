"""Who asked for a kernel: the nearest module on the stack that is no go-between."""

import os
import sys
from typing import NamedTuple

from kcache.inputs import stamps
from kcache.model.request import Stamp

_GO_BETWEENS = ("kcache", "cupy", "cupyx", "cupy_backends", "contextlib", "functools")


class Caller(NamedTuple):
    """A module's name for people, and the stamp of its package if that is an installed one."""

    name: str
    stamps: tuple[Stamp, ...]


def nearest() -> Caller:
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _GO_BETWEENS:
        frame = frame.f_back
    name, file = str(frame.f_globals.get("__name__")), str(frame.f_globals.get("__file__") or "")
    imported_as = getattr(frame.f_globals.get("__spec__"), "name", None)  # a script has none
    if name in ("__main__", "__mp_main__"):
        name = os.path.basename(file or "main").removesuffix(".py")
    return Caller(name, stamps.of_module(imported_as, file) if imported_as else ())
