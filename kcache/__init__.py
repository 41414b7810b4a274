"""Compile CUDA kernels once, and never run a stale one.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module

__version__ = "0.4.0"

TYPE_CHECKING = False  # spares every program under `kcache run` the import of typing
if TYPE_CHECKING:
    from kcache.api import Cache, install, lease, load
    from kcache.cache.outcome import Outcome
    from kcache.clients.library.leases import Lease
    from kcache.clients.library.module import Function, Module
    from kcache.inputs.kernel import Kernel
    from kcache.model.reasons import Origin, Status
    from kcache.util.errors import (
        CompileError,
        FrozenMissError,
        KcacheError,
        KernelNotFoundError,
        LoadError,
        NoCompilerError,
        UsageError,
    )

__all__ = [
    "Cache",
    "CompileError",
    "FrozenMissError",
    "Function",
    "KcacheError",
    "Kernel",
    "KernelNotFoundError",
    "Lease",
    "LoadError",
    "Module",
    "NoCompilerError",
    "Origin",
    "Outcome",
    "Status",
    "UsageError",
    "install",
    "lease",
    "load",
]


# Each name is imported on first use, so that `import kcache` costs a program next to nothing.
_MODULES = {
    "Function": "clients.library.module",
    "Kernel": "inputs.kernel",
    "Lease": "clients.library.leases",
    "Module": "clients.library.module",
    "Origin": "model.reasons",
    "Outcome": "cache.outcome",
    "Status": "model.reasons",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'kcache' has no attribute {name!r}")
    module = "util.errors" if name.endswith("Error") else _MODULES.get(name, "api")
    value = globals()[name] = getattr(import_module(f"kcache.{module}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
