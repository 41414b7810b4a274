"""`kcache run` puts this folder on PYTHONPATH, so every Python under it starts here.

That may be any Python, with or without kcache. Nothing is imported until the program imports CuPy.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _AfterCupyCompiler:
    """An import hook that installs the drop-in as soon as CuPy's compiler module has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = _find(name, path) if name == "cupy.cuda.compiler" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module: Any) -> None:
                execute(module)
                _install()

            spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def _find(name: str, path: Any = None) -> ModuleSpec | None:
    finders = [f for f in sys.meta_path if type(f).__name__ != _AfterCupyCompiler.__name__]
    specs = (finder.find_spec(name, path) for finder in finders if hasattr(finder, "find_spec"))
    return next(filter(None, specs), None)


def _install() -> None:
    if _find("kcache"):
        import gc

        was_enabled = gc.isenabled()
        gc.disable()  # imports make no garbage, and looking for it takes a tenth of their time
        try:
            import kcache

            kcache.install()
        finally:
            if was_enabled:
                gc.enable()
    elif os.environ.get("KCACHE_FROZEN") == "1":
        raise RuntimeError(f"{sys.executable} has no kcache, so it can't run CuPy frozen")


def _run_next_sitecustomize() -> None:
    spec = PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]
sys.meta_path.insert(0, _AfterCupyCompiler())
try:
    _run_next_sitecustomize()
finally:
    if not _find("kcache"):
        sys.stderr.write(
            f"kcache: warning: {sys.executable} has no kcache, so it runs without the cache;"
            " install kcache in its environment\n"
        )
