"""Read PyTorch's global switches, most of which its keys leave out.

They are found by their getters, so that a new release's switches count without being listed here.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any

from kcache.clients.frameworks.inductor.calls import torch

_GETTER = re.compile(r"_get_(\w+)|_?is_(\w+_enabled)")
# These describe the process or the machine, not a choice. The getters for TF32 and for one
# device's autocast are deprecated and may warn, so `_precisions` reads those switches.
_NOT_SWITCHES = re.compile(
    r"thread_name|caught_|upgraders|stats|cpu_capability|symbolize|_version|tracing|multithreading"
    r"|allow_tf32|float32_matmul|autocast_\w+_enabled|^autocast_enabled|_size$|_count$|_id$"
)
_CONFIGS = (  # Inductor's own is in its keys
    "torch._dynamo.config",
    "torch._functorch.config",
    "torch.compiler.config",
    "torch.fx.experimental._config",
)
# Settings that only choose what is logged, or how errors and caches are handled.
_NOT_FOR_THE_CODE = re.compile(r"log|verbose|debug|repro|cache|suppress_errors|recompile_limit")
_VARIABLES = re.compile(r"TORCH_CUDNN_|TORCHINDUCTOR_(?!.*(CACHE|THREADS|WORKER|REDIS|ISA_OK|DIR))")


def read() -> dict[str, str]:
    """Return each switch's value, by name."""
    found = dict([*_of_the_core(), *_precisions(), *_of_the_configs(), *_of_python()])
    found |= {name: value for name, value in os.environ.items() if _VARIABLES.match(name)}
    return {name: str(value) for name, value in sorted(found.items())}


@cache
def _getters() -> dict[str, Any]:
    """Return the functions of `torch._C` that take no argument and give a plain value."""
    found = {}
    for name, function in vars(torch()._C).items():
        if (match := _GETTER.fullmatch(name)) and not _NOT_SWITCHES.search(match[1] or match[2]):
            with suppress(Exception):
                if _is_plain(function()):
                    found[match[1] or match[2]] = function
    return found


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(each, int) for each in value)
    return isinstance(value, int | float | str | None) or hasattr(type(value), "__members__")


def _of_the_core() -> Iterator[tuple[str, object]]:
    return ((name, getter()) for name, getter in _getters().items())


def _precisions() -> Iterator[tuple[str, object]]:
    core = torch()._C
    yield "default_dtype", torch().get_default_dtype()
    for backend, operator in product(
        ("generic", "cuda", "mkldnn"), ("all", "matmul", "conv", "rnn")
    ):
        with suppress(RuntimeError):  # not every pair exists
            yield (
                f"{backend}.{operator}.precision",
                core._get_fp32_precision_getter(backend, operator),
            )
    for device in ("cpu", "cuda"):
        yield (
            f"{device}.autocast",
            core.is_autocast_enabled(device) and core.get_autocast_dtype(device),
        )


def _of_the_configs() -> Iterator[tuple[str, object]]:
    for module in _CONFIGS:
        config = sys.modules[module]
        for name in (name for name in config._config if not _NOT_FOR_THE_CODE.search(name)):
            # Reading a deprecated setting warns. Its successor is among the others.
            is_deprecated = getattr(config._config[name], "deprecated", False)
            if not is_deprecated and isinstance(value := getattr(config, name), int | float):
                yield f"{module.split('.')[1].lstrip('_')}.{name}", value


def _of_python() -> Iterator[tuple[str, object]]:
    """Yield the switches that PyTorch keeps in Python."""
    einsum = sys.modules.get("torch.backends.opt_einsum")
    yield "opt_einsum", einsum and einsum.is_available() and einsum.enabled and einsum.strategy
    yield "mha_fastpath", torch().backends.mha.get_fastpath_enabled()
    attention = sys.modules.get("torch.nn.attention")
    yield "flash_attention", getattr(attention, "current_flash_attention_impl", lambda: None)()
