"""The Python that kcache can start, which need not be `sys.executable`."""

import os
import sys

from kcache.util.errors import NoCompilerError


def find() -> str:
    """In a packaged app or an embedded Python, `sys.executable` is the app or is missing."""
    own = sys.executable or ""
    is_python = os.path.basename(own).startswith("python") and not getattr(sys, "frozen", False)
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    for path in (own if is_python else "", f"{sys.base_exec_prefix}/bin/python{version}"):
        if os.access(path, os.X_OK):
            return path
    raise NoCompilerError(f"this program has no Python {version} that could run the compiler")
