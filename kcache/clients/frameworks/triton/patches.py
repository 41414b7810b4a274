"""Patch Triton, so that its cache goes through manager.py.

The manager is put in place inside the process, and not by TRITON_CACHE_MANAGER. Children would
inherit that variable, and Triton fails in any Python that can't import the manager that it names.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from kcache.clients.frameworks.triton import tuner
from kcache.clients.frameworks.triton.calls import Compile, adapter, is_serving, state
from kcache.clients.frameworks.triton.manager import Manager
from kcache.clients.patching import wrap

_MOST_RETRIES = 5  # to get a kernel out of a folder whose files keep being damaged


def install(triton: ModuleType) -> None:
    if not adapter.accepts(triton.__version__, "3.4", "3.9"):
        return
    cache, compiler = sys.modules["triton.runtime.cache"], sys.modules["triton.compiler.compiler"]
    stock = {"get_cache_manager": cache.get_cache_manager, "compile": compiler.compile}

    @wrap(cache, "get_cache_manager")
    def get_cache_manager(original: Any, key: str) -> Any:
        manager = original(key)
        return Manager(manager) if is_serving() else manager

    @wrap(compiler, "compile")
    def compile(
        original: Any, src: Any, target: Any = None, options: Any = None, **rest: Any
    ) -> Any:
        work = partial(
            _compile, partial(original, src, target, options, **rest), src, target, options
        )
        return state.divert(work, src, target, options) if state.divert else work()

    patched = {"get_cache_manager": cache.get_cache_manager, "compile": compiler.compile}
    for name, module in list(sys.modules.items()):  # which have imported these by name
        if name.partition(".")[0] == "triton":
            vars(module).update(
                {k: v for k, v in patched.items() if vars(module).get(k) is stock[k]}
            )
    tuner.install(sys.modules["triton.runtime.autotuner"])


def _compile(run: Callable[[], Any], source: Any, target: Any, options: Any) -> Any:
    """Return `run()`, which is Triton's compile. Repeat it if Triton read a damaged file.

    The files are whole when Triton gets their paths, but may be cut before it reads them.
    """
    call = Compile(source, target, options)

    def attempt() -> Any:
        with state.set(compile=call), call.at_end:
            return run()

    for _ in range(_MOST_RETRIES):
        try:
            kernel = attempt()
            if call.files is None or _is_made_of(kernel, call.files):
                return kernel
        except (OSError, ValueError):
            if call.files is None:
                raise
    return attempt()


def _is_made_of(kernel: Any, files: dict[str, bytes]) -> bool:
    """Return whether Triton has read the binary and each intermediate form whole."""
    forms = kernel.asm.values()
    return all((x if isinstance(x, bytes) else x.encode()) in files.values() for x in forms)
