"""A binary on a device, and the handles that programs hold on it."""

import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

from kcache.clients.library import cupy_modules
from kcache.clients.library import device as devices
from kcache.tools import binaries
from kcache.util import driver
from kcache.util.errors import KernelNotFoundError, LoadError, UsageError

_ATTRIBUTES = (
    "max_threads_per_block", "shared_size_bytes", "const_size_bytes", "local_size_bytes",
    "num_regs", "ptx_version", "binary_version", "cache_mode_ca",
    "max_dynamic_shared_size_bytes", "preferred_shared_memory_carveout",
)  # fmt: skip


class SharedModule:
    """One binary in one device's context, shared by the `Module`s that are its handles.

    It is loaded on first use. Closing the last open handle drops the reference to CuPy's module,
    which CuPy unloads once nothing else, such as a `get_global` array, holds it.
    """

    def __init__(
        self, binary: bytes, lowered_names: Mapping[str, str], device: int, key: str | None = None
    ) -> None:
        self.binary, self.lowered_names, self.device, self.key = binary, lowered_names, device, key
        self.is_relocatable = False
        self.linked = b""  # relocatable code after linking; if empty, the driver links it
        self.lock = threading.RLock()
        self.handles: weakref.WeakSet[Module] = weakref.WeakSet()
        self.loaded: Any = None
        self._functions: dict[str, Any] = {}

    def module(self) -> Any:
        with self.lock:
            if self.loaded is None:
                with devices.current(self.device), devices.translated("can't load the binary"):
                    if self.is_relocatable and not self.linked:
                        self.linked = cupy_modules.linked_by_the_driver(self.binary)
                    image = self.linked or self.binary
                    self.loaded = cupy_modules.load_module(image, self.lowered_names)
            return self.loaded

    def lowered(self, name: str) -> str:
        """Return a name expression's lowered name, ignoring spaces. Return other names as given."""
        squeezed = {"".join(key.split()): value for key, value in self.lowered_names.items()}
        return self.lowered_names.get(name) or squeezed.get("".join(name.split()), name)

    def function(self, name: str) -> Any:
        if (found := self._functions.get(name)) is None:
            with self.lock, devices.current(self.device):
                try:
                    found = cupy_modules.function(self.module(), self.lowered(name))
                except RuntimeError as error:
                    if "NOT_FOUND" in str(error):
                        raise KernelNotFoundError(
                            name, self.spelled(binaries.kernels(self.binary))
                        ) from None
                    raise LoadError(f"can't load {name}: {error}") from None
                self._functions[name] = found
        return found

    def spelled(self, symbols: list[str]) -> list[str]:
        """Return the symbols, sorted, with each lowered name replaced by its name expression.

        If `symbols` is empty, as for a wrapped CuPy module, return all of the name expressions.
        """
        expressions = {lowered: name for name, lowered in self.lowered_names.items()}
        return sorted(expressions.get(symbol, symbol) for symbol in symbols or expressions)

    def unload(self) -> None:
        if self.loaded is not None:
            with devices.current(self.device):  # CuPy unloads when its last reference goes
                self._functions.clear()
                self.loaded = None


class Module:
    """A handle on compiled kernels on one device. `kcache.load` makes these.

    Using one that is closed, or while another device is current, raises LoadError.
    """

    def __init__(self, shared: SharedModule) -> None:
        self._shared = shared
        self._closed = False
        with shared.lock:
            shared.handles.add(self)

    @classmethod
    def wrap(cls, module: Any) -> Self:
        """Return a handle on a `cupy.RawModule` or `cupy.cuda.Module` of the current device."""
        device = devices.number()
        if (loaded := cupy_modules.module_inside(module)) is None:
            raise UsageError(f"can't wrap a {type(module).__name__}; give a cupy.RawModule")
        shared = SharedModule(b"", cupy_modules.lowered_names(loaded), device)
        shared.loaded = loaded
        return cls(shared)

    @property
    def device(self) -> int:
        return self._shared.device

    @property
    def key(self) -> str | None:
        """The key of the module's entry. None if it was loaded from PTX text or made by `wrap`."""
        return self._shared.key

    @property
    def closed(self) -> bool:
        return self._closed

    def get_function(self, name: str) -> "Function":
        """Return the kernel with this symbol or name expression, or raise KernelNotFoundError."""
        self._usable().function(name)
        return Function(self, name)

    def get_global(
        self, name: str, dtype: Any = "uint8", shape: int | Sequence[int] | None = None
    ) -> Any:
        """Return a `__device__` or `__constant__` variable, as a CuPy array that views it.

        The array is flat by default. Raise LoadError unless it covers the variable exactly.
        """
        shared, cupy = self._usable(), devices.cupy()
        with devices.current(shared.device):
            found = driver.variable(shared.module().ptr, shared.lowered(name))
        if found is None:
            raise KernelNotFoundError(name, shared.spelled(binaries.variables(shared.binary)))
        (address, size), item = found, cupy.dtype(dtype).itemsize
        if shape is None:
            shape = max(1, size // item)
        expected = item * math.prod(shape if isinstance(shape, Sequence) else [shape])
        if expected != size:
            raise LoadError(f"{name} has {size} bytes on the device, not the {expected} expected")
        memory = cupy.cuda.UnownedMemory(address, size, shared.module(), shared.device)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    def detach(self) -> Any:
        """Close this handle, and return its `cupy.cuda.Module`, which stays loaded while in use."""
        module = self._usable().module()
        self.close()
        return module

    def close(self) -> None:
        """Close this handle. If unloading the binary fails, the handle stays open.

        The binary is unloaded once no other handle is open and no `get_global` array is left.
        """
        shared = self._shared
        with shared.lock:
            if not self._closed and len(shared.handles) == 1:
                shared.unload()
            shared.handles.discard(self)
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"on device {self.device}"
        return f"<kcache.Module {(self.key or 'unstored')[:12]} {state}>"

    def _usable(self) -> SharedModule:
        if self._closed:
            raise LoadError("this module is closed; load it again")
        if (current := devices.number()) != self.device:
            raise LoadError(
                f"this module belongs to device {self.device}, but device {current} is current;"
                " load it once for each device"
            )
        return self._shared


class Function:
    """A kernel. Call it, and use attributes such as `num_regs`, as with a `cupy.RawKernel`."""

    def __init__(self, module: Module, name: str) -> None:
        self.module = module
        self.name = name

    def __call__(self, grid: Any, block: Any, args: Sequence[Any], **launch: Any) -> None:
        shared = self.module._usable()
        owner = getattr(launch.get("stream"), "device_id", -1)
        if owner not in (-1, shared.device):
            raise LoadError(
                f"{self.name} is on device {shared.device}, but the stream is device {owner}'s"
            )
        shared.function(self.name)(grid, block, args, **launch)

    @property
    def attributes(self) -> dict[str, int]:
        return {name: self._attribute(name) for name in _ATTRIBUTES}

    def __getattr__(self, name: str) -> int:
        if name not in _ATTRIBUTES:
            raise AttributeError(name)
        return self._attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ATTRIBUTES:
            self._attribute(name, value)
        else:
            super().__setattr__(name, value)

    def _attribute(self, name: str, value: int | None = None) -> int:
        function = self.module._usable().function(self.name)
        return cupy_modules.function_attribute(function, name, value)
