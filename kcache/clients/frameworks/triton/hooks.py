"""Notice when a program hooks, overrides or dumps Triton's back end, which then has to run in it.

Variables that the back end reads need no entry here, since the worker reports those that it reads.
"""

import os
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, ModuleType
from typing import Any

from kcache.clients.frameworks import user_code
from kcache.clients.frameworks.adapter import Adapter
from kcache.clients.frameworks.triton.calls import knobs

BACK_END = "triton.backends.nvidia.compiler"

_OWNERS = frozenset({"triton", "kcache"})
_SWITCHES = {  # of `triton.knobs.compilation`
    "always_compile": "Triton is set to compile anyway",
    "override": "Triton is set to override the IR",
    "dump_ir": "Triton is set to dump the IR",
    "use_ir_loc": "Triton is set to point its line table at the IR",
    "instrumentation_mode": "Triton is set to instrument its kernels",
}


def obstacle(backend: Any, options: Any) -> str:
    """Return why a worker might compile this kernel differently from the program, or ""."""
    back_end, settings = sys.modules[BACK_END], knobs()
    if Adapter.is_fresh_cache:
        return "the program compiles under fresh_cache"
    if type(backend) is not back_end.CUDABackend:
        return "its back end is not Triton's own for NVIDIA's GPUs"
    if options.arch != f"sm{backend.target.arch}":
        return "Triton is set to override the target"
    if not settings.propagate_env:
        return "Triton's settings may differ from its variables"
    switches = (why for name, why in _SWITCHES.items() if getattr(settings.compilation, name, 0))
    return next(switches, "") or ("the program hooks Triton's stages" if _is_hooked() else "")


def _is_hooked() -> bool:
    back_end = sys.modules[BACK_END]
    return bool(
        getattr(knobs().runtime, "add_stages_inspection_hook", None)
        or getattr(back_end.CUDABackend, "instrumentation", None)
        or getattr(sys.modules.get("triton._instrumentation"), "_callbacks", None)
        or any(name.startswith("TRITON_") and "PLUGIN" in name for name in os.environ)
        or any(user_code.foreign_functions(each, _OWNERS) for each in _functions(back_end))
    )


def _functions(back_end: ModuleType) -> Iterator[object]:
    """Yield what a program may have replaced: the back end's functions and passes."""
    owners = [back_end, back_end.CUDABackend, back_end.passes, back_end.llvm, back_end.nvidia]
    for owner in owners:  # also visits the modules that this loop appends
        for value in list(vars(owner).values()):
            if isinstance(value, ModuleType) and owner is not back_end:
                owners.append(value)
            elif not isinstance(value, BuiltinFunctionType | ModuleType | type):
                yield value
