"""Compile CUDA kernels once, and never run a stale one.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module

__version__ = "0.2.0"

TYPE_CHECKING = False  # spares every program under `kcache run` the import of typing
if TYPE_CHECKING:
    from kcache.api import Cache, install, lease, load
    from kcache.clients.library.module import Module
    from kcache.inputs.kernel import Kernel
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
    "KcacheError",
    "Kernel",
    "KernelNotFoundError",
    "LoadError",
    "Module",
    "NoCompilerError",
    "UsageError",
    "install",
    "lease",
    "load",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'kcache' has no attribute {name!r}")
    homes = {"Kernel": "inputs.kernel", "Module": "clients.library.module"}
    home = "util.errors" if name.endswith("Error") else homes.get(name, "api")
    value = globals()[name] = getattr(import_module(f"kcache.{home}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
