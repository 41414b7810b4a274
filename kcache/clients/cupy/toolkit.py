"""Find the parts of the CUDA Toolkit that CuPy uses beside NVRTC: nvcc and what a link needs."""

import os
from collections.abc import Iterator
from contextlib import suppress

from kcache import tools
from kcache.clients.cupy.installation import cuda_path_of_cupy_13
from kcache.model.request import Compiler
from kcache.tools import library_identity
from kcache.util import libraries, packages
from kcache.util.errors import INSTALL_HINT, NoCompilerError

DEVICE_RUNTIME = "libcudadevrt.a"


def nvcc_command(version: str, nvrtc: Compiler) -> list[str]:
    """Return the words of the command with which CuPy runs nvcc, or [""] if there is no nvcc."""
    if (named := os.environ.get("NVCC")) is not None:
        return named.split()
    paths = (f"{root}/bin/nvcc" for root in _roots_for_nvcc(version, nvrtc))
    return [next((path for path in paths if os.access(path, os.X_OK)), "")]


def _roots_for_nvcc(version: str, nvrtc: Compiler) -> Iterator[str]:
    """Yield the CUDA folders in which CuPy looks for nvcc, in order.

    CuPy 14 asks cuda-pathfinder first. Its search is repeated here, since pathfinder would start a
    process to find the CUDA runtime, its last resort.
    """
    if not version.startswith("13."):
        for name in ("cu13", "cuda_nvcc"):
            yield from packages.files(f"nvidia/{name}")
        cuda_path = os.environ.get("CUDA_PATH") or os.environ.get("CUDA_HOME")
        yield from filter(None, [os.environ.get("CONDA_PREFIX"), cuda_path])
        for major in (13, 12):
            if runtime := libraries.find_installed(f"libcudart.so.{major}"):
                yield libraries.cuda_root(runtime)
                break
    yield from _cuda_path(version, nvrtc)


def _cuda_path(version: str, nvrtc: Compiler) -> tuple[str, ...]:
    """Return the folder that CuPy takes for the CUDA installation, as a tuple of one, or ()."""
    if version.startswith("13."):
        return cuda_path_of_cupy_13()
    return (libraries.cuda_root(nvrtc.path) if nvrtc.path else "/usr/local/cuda",)


def device_runtime_folders(version: str, nvrtc: Compiler) -> tuple[str, ...]:
    """Return the first folder that has libcudadevrt.a, as a tuple of one, or ().

    Wheels are searched too, since CUDA 12's have the file in a place where CuPy does not look.
    """
    roots, machine = _cuda_path(version, nvrtc), os.uname().machine.replace("aarch64", "sbsa")
    subfolders = ("lib64", "lib", f"targets/{machine}-linux/lib")
    folders = [f"{root}/{subfolder}" for root in roots for subfolder in subfolders]
    wheels = [*packages.files("nvidia/cu*/lib")]
    # With no NVRTC to go by, the root may be the wrong one, so the wheels come first.
    folders = folders + wheels if nvrtc.path else wheels + folders
    return tuple(f for f in folders if os.path.isfile(f"{f}/{DEVICE_RUNTIME}"))[:1]


def linker(nvrtc: Compiler) -> Compiler:
    """Return an nvJitLink that can link this NVRTC's output, or raise NoCompilerError."""
    needed = library_identity.release(nvrtc.identity)
    name = f"libnvJitLink.so.{needed[0] if needed else '1[23]'}"
    beside = [f"{os.path.dirname(nvrtc.path)}/{name}"] if nvrtc.path else []
    for path in filter(os.path.exists, [*packages.files(f"nvidia/*/lib/{name}"), *beside]):
        with suppress(NoCompilerError):
            found = tools.named("nvjitlink").identify(path)
            if library_identity.release(found.identity) >= needed:
                return found
    raise NoCompilerError(f"no nvJitLink as new as NVRTC is installed; {INSTALL_HINT}")
