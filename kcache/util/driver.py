"""Query the CUDA driver through ctypes."""

import ctypes
import os
from contextlib import suppress
from typing import NamedTuple

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_ANSWER_SECONDS = 60
_SIGKILL = 9


class Gpu(NamedTuple):
    """A visible GPU. Its capability is 90 for sm_90."""

    name: str
    capability: int


def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def version() -> str:
    """Return the newest CUDA version that the driver supports, or "" if there is no driver."""
    number = ctypes.c_int()
    try:
        _library().cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return ""
    return f"{number.value // 1000}.{number.value % 1000 // 10}"


def gpus() -> list[Gpu]:
    count = ctypes.c_int()
    if not version() or _library().cuInit(0) or _library().cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [_gpu(_library(), number) for number in range(count.value)]


def first_gpu_by_a_child() -> Gpu | None:
    """Ask a fork for the first visible GPU, so that the driver starts no thread here."""
    import select

    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writing, "{0.capability} {0.name}".format(gpus()[0]).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe, suppress(ChildProcessError):
        if not select.select([pipe], [], [], _ANSWER_SECONDS)[0]:
            os.kill(pid, _SIGKILL)
            return None
        capability, _, name = pipe.read().decode().partition(" ")
        os.waitpid(pid, 0)
    return Gpu(name, int(capability)) if name else None


def _gpu(cuda: ctypes.CDLL, number: int) -> Gpu:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    cuda.cuDeviceGet(ctypes.byref(device), number)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    return Gpu(name.value.decode(), major.value * 10 + minor.value)


def variable(module: int, name: str) -> tuple[int, int] | None:
    """Return the device address and size of a global in a CUmodule, or None on failure."""
    address, size = ctypes.c_uint64(), ctypes.c_size_t()
    status = _library().cuModuleGetGlobal_v2(
        ctypes.byref(address), ctypes.byref(size), ctypes.c_void_p(module), name.encode()
    )
    return None if status else (address.value, size.value)
