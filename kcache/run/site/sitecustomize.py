"""`kcache run` puts this folder on PYTHONPATH, so Pythons under it run this file at start-up.

That may be any Python from 2.7 on, with or without kcache, so this file has no newer syntax. It
prints nothing and, unless the run is recorded, imports no kcache module until the program imports
CuPy.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401 - the type comments use it


class _AfterCupyCompiler:
    """An import hook that installs the drop-in as soon as CuPy's compiler module has run."""

    def find_spec(self, name, path=None, target=None):
        # type: (str, Any, Any) -> Any
        spec = _find(name, path) if name == "cupy.cuda.compiler" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module):
                # type: (Any) -> None
                execute(module)
                _install()

            spec.loader.exec_module = execute_and_install
        return spec


def _find(name, path):
    # type: (str, Any) -> Any
    """Return the module spec that the other import finders give, or None."""
    finders = [f for f in sys.meta_path if type(f).__name__ != _AfterCupyCompiler.__name__]
    specs = (finder.find_spec(name, path) for finder in finders if hasattr(finder, "find_spec"))
    return next(filter(None, specs), None)


def _install():
    # type: () -> None
    import gc

    was_enabled = gc.isenabled()
    gc.disable()  # imports leave no garbage, and the collector takes a tenth of their time
    try:
        import kcache

        kcache.install()
    except Exception as error:
        is_absent = getattr(error, "name", "") == "kcache"
        problem = sys.executable + " has no kcache; install it there" if is_absent else str(error)
        if os.environ.get("KCACHE_FROZEN") == "1":
            raise RuntimeError("CuPy can't run frozen: " + problem)  # noqa: B904
        sys.stderr.write("kcache: warning: " + problem + "; CuPy runs without the drop-in\n")
    finally:
        if was_enabled:
            gc.enable()


def _load_hook():
    # type: () -> None
    """Load the C library if LD_PRELOAD lacks it, as when a script overwrote that for jemalloc."""
    hook = os.environ.get("KCACHE_RUN_HOOK")
    if hook and "/hook.so" not in os.environ.get("LD_PRELOAD", ""):
        try:
            import ctypes

            ctypes.CDLL(hook, ctypes.RTLD_GLOBAL)
        except (ImportError, OSError):  # this Python is for another machine, or has no ctypes
            pass


def _watch_opened_files():
    # type: () -> None
    """If the run is recorded, note the files that the program reads its kernels from."""
    if os.environ.get("KCACHE_RUN_RECORDING"):
        try:
            from kcache.cache import opened_files

            opened_files.watch()
        except Exception:  # this Python has no kcache
            pass


def _run_next_sitecustomize():
    # type: () -> None
    """Import the sitecustomize that this file shadows, if any, and leave that in sys.modules."""
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        sys.modules["sitecustomize"] = ours
        if "sitecustomize" not in str(error):
            raise


_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]
if sys.version_info >= (3, 4):  # noqa: UP036
    sys.meta_path.insert(0, _AfterCupyCompiler())
_load_hook()
_watch_opened_files()
_run_next_sitecustomize()
