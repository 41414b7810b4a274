"""`kcache run` puts this folder on PYTHONPATH, so Pythons under it run this file at start-up.

That may be any Python from 2.7 on, with or without kcache, so this file has no newer syntax. It
imports no kcache module until the program imports CuPy or a framework, unless the run is recorded.
`kcache.install()` loads it under another name, for `watch_imports` alone.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401 - the type comments use it

# The modules that are patched as soon as they have run, and the client that each belongs to.
_CLIENTS = {
    "cupy.cuda.compiler": "cupy",
    "triton": "triton",
    "jax": "jax",
    "torch._inductor.utils": "inductor",
    "torch._inductor.codecache": "inductor",
    "torch._functorch._aot_autograd.autograd_cache": "inductor",
    "torch._functorch.aot_autograd": "inductor",
    "torch._inductor.compile_fx": "inductor",
    "torch._inductor.triton_bundler": "inductor",
    "torch._inductor.runtime.autotune_cache": "inductor",
    "torch._inductor.compile_worker.subproc_pool": "inductor",
}
_turned_on = []  # type: list[str]
_uncovered = set()  # type: set[str]


class _AfterImport:
    """An import hook that installs a client as soon as one of its modules has run."""

    def find_spec(self, name, path=None, target=None):
        # type: (str, Any, Any) -> Any
        spec = _find(name, path) if name in _CLIENTS else None
        if spec and spec.loader and spec.origin:
            execute = spec.loader.exec_module

            def execute_and_install(module):
                # type: (Any) -> None
                execute(module)
                if module.__name__ == name:  # some loaders serve many modules
                    _install(_CLIENTS[name], module)

            spec.loader.exec_module = execute_and_install
        return spec


def watch_imports(clients):
    # type: (list[str]) -> None
    """Install these clients into the modules that are imported now, or will be."""
    _turned_on[:] = clients
    sys.meta_path.insert(0, _AfterImport())
    for name, client in _CLIENTS.items():
        if name in sys.modules and client != "cupy":  # `kcache.install` has patched CuPy
            _install(client, sys.modules[name])


def _find(name, path):
    # type: (str, Any) -> Any
    """Return the module spec that the other import finders give, or None."""
    finders = [f for f in sys.meta_path if type(f).__name__ != _AfterImport.__name__]
    specs = (finder.find_spec(name, path) for finder in finders if hasattr(finder, "find_spec"))
    return next(filter(None, specs), None)


def _install(client, module):
    # type: (str, Any) -> None
    import gc

    if client not in _turned_on:
        if client != "cupy" or "native" not in _turned_on:  # the C library sees CuPy's compiles too
            _leave_uncovered(client, "the clients setting leaves it out", by_choice=True)
        return
    was_enabled = gc.isenabled()
    gc.disable()  # imports leave no garbage, and the collector takes a tenth of their time
    try:
        import kcache

        if client == "cupy":
            kcache.install()
        else:
            patches = "kcache.clients.frameworks." + client + ".patches"
            __import__(patches, fromlist=["install"]).install(module)
    except Exception as error:
        is_absent = getattr(error, "name", "") == "kcache"
        problem = sys.executable + " has no kcache; install it there" if is_absent else str(error)
        if client != "cupy":
            if _leave_uncovered(client, problem, by_choice=False):
                sys.stderr.write(
                    "kcache: warning: " + client + " is not covered: " + problem + "\n"
                )
        elif os.environ.get("KCACHE_FROZEN") == "1":
            raise RuntimeError("CuPy can't run frozen: " + problem)  # noqa: B904
        else:
            sys.stderr.write("kcache: warning: " + problem + "; CuPy runs without the drop-in\n")
    finally:
        if was_enabled:
            gc.enable()


def _leave_uncovered(client, why, by_choice):
    # type: (str, str, bool) -> bool
    """Tell `kcache run` that a client is not covered. Return False if it has been told already.

    This does what `run_state.add_event` does, since this Python may have no kcache.
    """
    if client in _uncovered:
        return False
    _uncovered.add(client)
    path, _, name = os.environ.get("KCACHE_RUN_FLAGS", "").partition(" ")
    try:
        if name and name in os.readlink(path):
            import json

            event = {"kind": "uncovered", "client": client, "why": why, "by_choice": by_choice}
            event["pid"] = os.getpid()
            with open(path, "a") as log:
                log.write(json.dumps(event) + "\n")
    except OSError:
        pass
    return True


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


if __name__ == "sitecustomize":
    _here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]
    if sys.version_info >= (3, 4):  # noqa: UP036
        watch_imports(os.environ.get("KCACHE_RUN_CLIENTS", "cupy").split(","))
    _load_hook()
    _watch_opened_files()
    _run_next_sitecustomize()
