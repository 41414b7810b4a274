"""Wrap the private CuPy functions that are needed to load a binary and launch its kernels."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any


def current_target() -> tuple[str, str]:
    """Return CuPy's target and output for the current device, such as ("sm_90", "cubin")."""
    option, emit = sys.modules["cupy.cuda.compiler"]._get_arch_for_options_for_nvrtc(None)
    return option.removeprefix("-arch="), emit


def load_module(binary: bytes, lowered_names: Mapping[str, str]) -> Any:
    module = sys.modules["cupy.cuda.function"].Module()
    module.load(binary)
    module._set_mapping(dict(lowered_names))
    return module


def linked_by_the_driver(binary: bytes) -> bytes:
    """Link the binary with the device runtime, using the driver's linker as CuPy does.

    Return b"" if that fails, since code that calls nothing external still loads unlinked.
    """
    with suppress(RuntimeError):
        state = sys.modules["cupy.cuda.function"].LinkState()
        state.add_ptr_data(binary, "cupy.ptx")
        state.add_ptr_file(sys.modules["cupy.cuda.compiler"]._get_cudadevrt_path())
        return bytes(state.complete())
    return b""


def module_inside(module: Any) -> Any:
    """Return a RawModule's loaded module, or `module` if it is a loaded module, or else None."""
    module = getattr(module, "module", module)
    return module if isinstance(module, sys.modules["cupy.cuda.function"].Module) else None


def lowered_names(module: Any) -> dict[str, str]:
    return dict(module.mapping or {})


def function(module: Any, lowered_name: str) -> Any:
    return module.get_function(lowered_name)


def function_attribute(function: Any, name: str, value: int | None = None) -> int:
    """Get, and optionally first set, one of the driver's CU_FUNC_ATTRIBUTE_ values."""
    driver = sys.modules["cupy_backends.cuda.api.driver"]
    attribute = getattr(driver, f"CU_FUNC_ATTRIBUTE_{name.upper()}")
    if value is not None:
        driver.funcSetAttribute(function.ptr, attribute, value)
    return int(driver.funcGetAttribute(attribute, function.ptr))
