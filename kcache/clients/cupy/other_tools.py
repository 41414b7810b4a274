"""The nvcc, the nvJitLink and the libcudadevrt.a that go with this CuPy, found with no process."""

import os
from collections.abc import Iterator
from contextlib import suppress

from kcache.clients.cupy import installation
from kcache.model.request import Compiler
from kcache.tools import library_identity, tool
from kcache.util import packages, shared_libraries
from kcache.util.errors import INSTALL_HINT, NoCompilerError

DEVICE_RUNTIME = "libcudadevrt.a"


def nvcc_command(version: str, nvrtc: Compiler) -> list[str]:
    """Empty if there is none."""
    if (named := os.environ.get("NVCC")) is not None:
        return named.split()
    paths = (f"{root}/bin/nvcc" for root in _roots_for_nvcc(version, nvrtc))
    return [next((path for path in paths if os.access(path, os.X_OK)), "")]


def _roots_for_nvcc(version: str, nvrtc: Compiler) -> Iterator[str]:
    """CuPy 14 asks cuda-pathfinder first, which would start a process for the last of these."""
    if not version.startswith("13."):
        for name in ("cu13", "cuda_nvcc"):
            yield from packages.files(f"nvidia/{name}")
        variables = os.environ.get
        yield from filter(None, [variables("CONDA_PREFIX")])
        yield from filter(None, [variables("CUDA_PATH") or variables("CUDA_HOME")])
        for major in (13, 12):
            if runtime := shared_libraries.find(f"libcudart.so.{major}"):
                yield shared_libraries.cuda_root(runtime)
                break
    yield from _cuda_path(version, nvrtc)


def _cuda_path(version: str, nvrtc: Compiler) -> tuple[str, ...]:
    """Where CuPy takes CUDA to be."""
    if version.startswith("13."):
        return installation.cuda_path_of_cupy_13()
    return (shared_libraries.cuda_root(nvrtc.path) if nvrtc.path else "/usr/local/cuda",)


def device_runtime_folders(version: str, nvrtc: Compiler) -> tuple[str, ...]:
    """The one that has it. CUDA 12's wheels have it in a place where CuPy does not look."""
    roots, machine = _cuda_path(version, nvrtc), os.uname().machine.replace("aarch64", "sbsa")
    folders = [
        f"{r}/{lib}" for r in roots for lib in ("lib64", "lib", f"targets/{machine}-linux/lib")
    ]
    wheels = [*packages.files("nvidia/cu*/lib")]
    folders = folders + wheels if nvrtc.path else wheels + folders  # or the root is only a guess
    return tuple(f for f in folders if os.path.isfile(f"{f}/{DEVICE_RUNTIME}"))[:1]


def linker(nvrtc: Compiler) -> Compiler:
    """Raises NoCompilerError unless there is one that can link what this NVRTC makes."""
    needed = library_identity.release(nvrtc.identity)
    name = f"libnvJitLink.so.{needed[0] if needed else '1[23]'}"
    beside = [f"{os.path.dirname(nvrtc.path)}/{name}"] if nvrtc.path else []
    for path in filter(os.path.exists, [*packages.files(f"nvidia/*/lib/{name}"), *beside]):
        with suppress(NoCompilerError):
            found = tool.named("nvjitlink").identify(path)
            if library_identity.release(found.identity) >= needed:
                return found
    raise NoCompilerError(f"no nvJitLink as new as NVRTC is installed; {INSTALL_HINT}")
