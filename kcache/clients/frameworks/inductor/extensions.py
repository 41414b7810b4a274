"""Find the code that a program has plugged into PyTorch's compiler, which no key covers.

That is a pass, a lowering, a pattern, a decomposition, a kernel for one of PyTorch's operators, or
a function that replaces one of PyTorch's.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from types import BuiltinFunctionType, FunctionType
from typing import Any

from kcache.clients.frameworks import user_code
from kcache.clients.frameworks.inductor.calls import torch

# The namespaces of PyTorch's own operators, all of whose code comes with its release.
_NAMESPACES = re.compile(
    r"aten|prims?|inductor|inductor_prims|higher_order|_?c10d(_functional(_autograd)?)?|rngprims"
    r"|mkl|mkldnn|onednn|_?quantized(_decomposed)?|profiler|streams|symm_mem"
)
_OWNERS = frozenset({"torch", "torchgen", "functorch", "kcache", "sympy", "typing_extensions"})
_DEPENDENCIES = ("triton", "jinja2", "numpy", "networkx", "mpmath", "filelock", "optree")
# The modules that turn a graph into code, without those that are that code.
_COMPILER = re.compile(r"torch\._(inductor\.(?!runtime\.compile_tasks\.)|functorch\.partitioners)")
_PASS_MODULES = [f"torch._inductor.fx_passes.{x}" for x in ("pre_grad", "joint_graph", "post_grad")]
_PUBLIC_MODULES = (
    "torch",
    "torch.functional",
    "torch.nn.functional",
    "torch.linalg",
    "torch._C._nn",
)

_own: dict[int, object] = {}  # the functions that are known to be PyTorch's, by their ids


@cache
def _is_own_namespace(operator: Any) -> bool:
    name = getattr(operator, "_qualified_op_name", None) or operator._name
    return bool(_NAMESPACES.fullmatch(name.partition("::")[0]))


def is_own_operator(target: Any) -> bool:
    """Return False for an operator that PyTorch does not define. Any other value gives True."""
    kind: type = type(target)
    return not _is_operator(kind) or _is_own_namespace(target)


@cache
def _is_operator(kind: type) -> bool:
    return issubclass(kind, torch()._ops.OpOverload | torch()._ops.OpOverloadPacket)


def foreign(values: Iterable[object]) -> list[object]:
    """Return those of the values that are, or wrap, code from outside PyTorch."""
    found = []
    for value in values:
        if id(value) not in _own and not isinstance(value, BuiltinFunctionType):
            if user_code.foreign_functions(value, _OWNERS):
                found.append(value)
            elif type(value) is FunctionType:
                _own[id(value)] = value
    return found


def of_inductor(operators: Iterable[object] = ()) -> list[object]:
    """Return the foreign code that may run while Inductor compiles a graph with these operators."""
    used, lowering = set(operators), sys.modules.get("torch._inductor.lowering")
    lowerings = list(getattr(lowering, "lowerings", {}).items())
    reachable = (code for target, code in lowerings if target in used or is_own_operator(target))
    devices = getattr(sys.modules.get("torch._inductor.codegen.common"), "device_codegens", {})
    generators = (each for device in devices.values() for each in vars(device).values())
    settings = _settings("torch._inductor.config")
    return [*foreign([*settings, *_patterns(), *reachable, *generators]), *_replaced_functions()]


def of_autograd(decompositions: Any, compilers: Iterable[object]) -> list[object]:
    """Return the foreign code that may run while AOTAutograd traces PyTorch's own operators.

    `compilers` are the functions that it hands its graphs to.
    """
    tables = [decompositions or {}, *torch()._decomp.global_decomposition_table.values()]
    rules = (code for table in tables for op, code in list(table.items()) if is_own_operator(op))
    owners = [sys.modules[name] for name in _PUBLIC_MODULES] + [torch().Tensor]
    public = (x for owner in owners for x in list(vars(owner).values()) if not isinstance(x, type))
    modes = [
        *torch().overrides._get_current_function_mode_stack(),
        *torch().utils._python_dispatch._get_current_dispatch_mode_stack(),
        *(torch()._C._autograd._top_saved_tensors_default_hooks(True) or ()),
    ]
    settings = _settings("torch._functorch.config")
    candidates = [*rules, *filter(callable, public), *_python_kernels(), *modes, *settings]
    # These are made for each graph, and hold it, so `foreign` must not remember them.
    in_compilers = (x for each in compilers for x in user_code.foreign_functions(each, _OWNERS))
    return [*in_compilers, *foreign(candidates), *_library_kernels()]


def _settings(module: str) -> Iterator[object]:
    """Yield the values that the program has given to a config's settings, such as custom passes."""
    for entry in sys.modules[module]._config.values():
        value = entry.user_override
        value = value.get(None) if hasattr(type(value), "reset") else value  # a context variable
        for each in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(each, int | float | str | None):
                yield each


def _patterns() -> Iterator[object]:
    """Yield the functions in the tables of Inductor's pattern matcher."""
    for module in filter(None, map(sys.modules.get, _PASS_MODULES)):
        for value in list(vars(module).values()):
            for table in value if isinstance(value, list) else [value]:
                if type(table).__name__ == "PatternMatcherPass":
                    entries = (entry for each in table.patterns.values() for entry in each)
                    yield from (x for entry in entries for x in vars(entry).values() if callable(x))


def _replaced_functions() -> Iterator[object]:
    """Yield the functions that have been put in place of Inductor's functions and methods."""
    modules = [x for name, x in list(sys.modules.items()) if _COMPILER.match(name)]
    classes = (x for module in modules for x in vars(module).values() if isinstance(x, type))
    for owner in [*modules, *{x for x in classes if x.__module__.startswith("torch.")}]:
        for value in list(vars(owner).values()):
            if type(value) is FunctionType and not _is_usual(value.__globals__.get("__name__")):
                yield value


@cache
def _is_usual(module: str | None) -> bool:
    """Return whether Inductor may have a function of this module. None means a generated one."""
    package = (module or "torch").partition(".")[0]
    return package in _OWNERS or package in _DEPENDENCIES or package in sys.stdlib_module_names


def _python_kernels() -> Iterator[object]:
    """Yield the functions that `py_impl` has registered for ATen's operators."""
    aten = torch().ops.aten
    for packet in [getattr(aten, name) for name in aten._dir]:
        for overload in list(packet._dir):
            yield from getattr(packet, overload).py_kernels.values()


def _library_kernels() -> Iterator[str]:
    """Yield ATen's operators for which code outside PyTorch has registered a kernel in Python."""
    for name in list(torch().library._impls):
        if name.startswith("aten/") and not name.endswith("/Meta"):  # PyTorch has thousands
            registrations = torch()._C._dispatch_dump(f"aten::{name.split('/')[1]}")
            if not all(map(_is_own_place, re.findall(r"registered at (.*?):\d+", registrations))):
                yield name


def _is_own_place(file: str) -> bool:
    """Return whether PyTorch has made a registration here. `torch.library` makes a program's."""
    folder = torch().__path__[0]
    if file.startswith(folder):
        return not file.startswith((f"{folder}/library.py", f"{folder}/_library/"))
    return file == "/dev/null" or file.endswith((".cpp", ".h", ".cu"))
