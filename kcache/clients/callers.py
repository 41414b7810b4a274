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
        """The version of the installed package that has this module, as a tuple of one.

        Empty for a script or the user's own code. The first lookup reads files.
        """
        return source_versions.of_module(self.imported_as, self.file) if self.imported_as else ()


def nearest() -> CallingModule:
    """Return the nearest module on the stack outside kcache, CuPy, contextlib and functools.

    If there is none, return the outermost frame's module.
    """
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _WRAPPERS:
        frame = frame.f_back
    name, file = str(frame.f_globals.get("__name__")), str(frame.f_globals.get("__file__") or "")
    imported_as = getattr(frame.f_globals.get("__spec__"), "name", None)
    if name in ("__main__", "__mp_main__"):
        name = os.path.basename(file or "main").removesuffix(".py")
    return CallingModule(name, imported_as, file)
