"""Find the Python module that requested a kernel, by walking up the stack."""

import os
import sys
from typing import NamedTuple

from kcache.inputs import source_versions
from kcache.model.request import SourceVersion

_WRAPPERS = ("kcache", "cupy", "cupyx", "cupy_backends", "contextlib", "functools")


class CallingModule(NamedTuple):
    """The module whose code requested a kernel."""

    name: str  # for display
    imported_as: str | None  # None for a script
    file: str

    @property
    def versions(self) -> tuple[SourceVersion, ...]:
        """The source version of the module's package, if that is installed. This reads files."""
        return source_versions.of_module(self.imported_as, self.file) if self.imported_as else ()


def nearest() -> CallingModule:
    """Return the nearest module on the stack that is not kcache, CuPy or a standard wrapper."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _WRAPPERS:
        frame = frame.f_back
    name, file = str(frame.f_globals.get("__name__")), str(frame.f_globals.get("__file__") or "")
    imported_as = getattr(frame.f_globals.get("__spec__"), "name", None)
    if name in ("__main__", "__mp_main__"):
        name = os.path.basename(file or "main").removesuffix(".py")
    return CallingModule(name, imported_as, file)
