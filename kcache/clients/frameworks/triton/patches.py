"""Patch Triton, so that its compiles go through compiles.py and its files through manager.py.

The manager is put in place inside the process, and not by TRITON_CACHE_MANAGER. Children would
inherit that variable, and Triton fails in any Python that can't import the manager that it names.
"""

import os
import subprocess
import sys
import traceback
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from kcache.clients.frameworks.adapter import Adapter, rebind, require
from kcache.clients.frameworks.triton import own_key, tuner
from kcache.clients.frameworks.triton.calls import adapter, driver, has_stock_manager, state
from kcache.clients.patching import by_name
from kcache.ipc import run_state

_BUILDERS = [f"compile_{x}_from_{y}" for x in ("module", "so") for y in ("src", "file")]


def install(triton: ModuleType) -> None:
    adapter.install(triton.__version__, _patch)


def _patch() -> None:
    _patch_compiles(sys.modules["triton.compiler.compiler"])
    _patch_manager(sys.modules["triton.runtime.cache"])
    _patch_builders(sys.modules["triton.runtime.build"])
    own_key.install(sys.modules["triton.runtime.cache"])
    tuner.install(sys.modules["triton.runtime.autotuner"])


def _patch_compiles(compiler: ModuleType) -> None:
    require(compiler, "parse", "full_name", "ext", "context")  # which a worker calls
    require(compiler, "make_backend", "target")
    backend_class = sys.modules["triton.backends.nvidia.compiler"].CUDABackend

    @adapter.wrap(compiler, "compile", "src", "target", "options")
    def compile(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        from kcache.clients.frameworks.triton.compiles import Compile

        if not has_stock_manager():
            return original(*args, **kwargs)
        given = by_name(original, args, kwargs)
        source, target = given["src"], given["target"] or driver().get_current_target()
        call = Compile(partial(original, *args, **kwargs), source, target, given["options"])
        return state.divert(call) if state.divert else call.finish()

    rebind(compiler, "compile")

    @adapter.wrap(backend_class, "add_stages", "stages", "options", "language")
    def add_stages(original: Any, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if replace := state.replace_stages:
            given = by_name(original, args, kwargs)
            replace(given["self"], given["stages"], given["options"], given["language"])


def _patch_manager(cache: ModuleType) -> None:
    @adapter.wrap(cache, "get_cache_manager", "key")
    def get_cache_manager(original: Any, key: str) -> Any:
        from kcache.clients.frameworks.triton.manager import Manager

        manager = original(key)
        return Manager(manager) if has_stock_manager() else manager

    rebind(cache, "get_cache_manager")


def _patch_builders(build: ModuleType) -> None:
    """Note whether a shared library is built from nothing but what Triton's key covers.

    That holds for Triton's and PyTorch's launchers. A program's own may read its headers.
    """

    def compile_library(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = by_name(original, args, kwargs)
        is_alone = '#include "' not in given.get("src", '#include "') and not any(
            given.get(name) for name in ("include_dirs", "library_dirs", "libraries", "ccflags")
        )
        with state.set(is_own_library=is_alone or _calling_package() in ("triton", "torch")):
            return original(*args, **kwargs)

    for name in (name for name in _BUILDERS if hasattr(build, name)):
        adapter.wrap(build, name, "name")(compile_library)
        rebind(build, name)

    def check_call(command: list[str], **kwargs: Any) -> int:
        """Keep the client `commands` out of a launcher's build, which would count twice."""
        if state.is_own_library and not Adapter.is_fresh_cache and has_stock_manager():
            kwargs.setdefault(
                "env", {k: v for k, v in os.environ.items() if k != run_state.COMMANDS}
            )
        if state.is_ahead:  # a failure's messages are left to the next try
            built = subprocess.run(command, check=True, stderr=subprocess.PIPE, **kwargs)
            os.write(2, built.stderr)
            return 0
        return subprocess.check_call(command, **kwargs)

    vars(build)["subprocess"] = SimpleNamespace(**vars(subprocess) | {"check_call": check_call})


def _calling_package() -> str:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames)
    return next((package for package in packages if package != "kcache"), "")
