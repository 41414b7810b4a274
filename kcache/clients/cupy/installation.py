"""Find CuPy, and the NVRTC and the headers that it uses here, without importing CuPy."""

import importlib.util
import json
import os
import re
import site
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from kcache.tools import library_identity
from kcache.util import packages
from kcache.util.errors import INSTALL_HINT, CompilerReplacedError, NoCompilerError

_WHEEL_LIBRARIES = "nvidia/cu*/lib/libnvrtc.so.[0-9][0-9]"
_WHEEL_HEADER = "nvidia/cu*/include/cuda_runtime.h"
_DELETED = " (deleted)"  # how /proc marks a loaded file that was removed or replaced
_SET_PATH = "import sys; sys.path[:] = sys.argv[1:]"
_ASK_PATHFINDER = (
    f"{_SET_PATH}; from cuda import pathfinder; "
    "print(pathfinder.load_nvidia_dynamic_lib('nvrtc').abs_path)"
)
_PRINT_LOADED = (
    "print(next(l[l.index('/'):-1] for l in open('/proc/self/maps') if '/libnvrtc.so' in l))"
)
_ASK_LOADER = f"import ctypes, sys; ctypes.CDLL(sys.argv[1]); {_PRINT_LOADED}"
_ASK_CUPY = f"{_SET_PATH}; from cupy.cuda import nvrtc; nvrtc.getVersion(); {_PRINT_LOADED}"


def nvrtc(package: str, version: str, afresh: bool) -> str:
    """Return the path of CuPy's NVRTC. With `afresh`, ignore any that this process has loaded.

    `package` and `version` are CuPy's folder and version. Raise NoCompilerError if there is no
    NVRTC, or if the loaded one was replaced on disk.
    """
    loaded = "" if afresh else _loaded_library(package, version)
    library = loaded or _library_to_load(package, version)
    if not library:
        raise NoCompilerError(f"NVRTC is not installed; {INSTALL_HINT}")
    if library.endswith(_DELETED):
        raise CompilerReplacedError(library.removesuffix(_DELETED))
    return library


def nvrtc_that_cupy_loads() -> str:
    """Have CuPy load NVRTC in a new process. Return the library's path, or "" if that fails."""
    return _ask_python(_ASK_CUPY, *sys.path)


def cache_folder() -> str:
    given = os.environ.get("CUPY_CACHE_DIR")
    return os.path.abspath(given or os.path.expanduser("~/.cupy/kernel_cache"))


def cupy() -> tuple[str, str]:
    """Return CuPy's folder and version, or two empty strings if it is not installed."""
    with suppress(OSError, ValueError):
        spec = importlib.util.find_spec("cupy")
        if spec and spec.origin:
            package = os.path.dirname(os.path.abspath(spec.origin))
            with open(f"{package}/_version.py") as file:
                if match := re.search(r"__version__ = ['\"](.+)['\"]", file.read()):
                    return package, match[1]
    return "", ""


def _loaded_library(package: str, version: str) -> str:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        loaded = {line[line.index("/") : -1] for line in maps if "/libnvrtc.so" in line}
    if version.startswith("13."):
        return min((path for path in loaded if _soname(package) in path), default="")
    if len(loaded) > 1:  # PyTorch may have brought another; pathfinder remembers which is CuPy's
        from cuda import pathfinder

        return str(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    return min(loaded, default="")


def _soname(package: str) -> str:
    """Return the name under which CuPy 13 asks the dynamic loader for NVRTC."""
    return f"libnvrtc.so.{_build_settings(package).get('cuda', '12').partition('.')[0]}"


def _build_settings(package: str) -> dict[str, Any]:
    """Return CuPy 13's build metadata (its CUDA version, and pip or conda), or {} if unreadable."""
    with suppress(OSError, ValueError), open(f"{package}/.data/_wheel.json", "rb") as file:
        return dict(json.load(file))
    return {}


def _library_to_load(package: str, version: str) -> str:
    if version.startswith("13.") and (library := _ask_python(_ASK_LOADER, _soname(package))):
        return library
    wheels = packages.files(_WHEEL_LIBRARIES)
    if version.startswith("13."):
        wheels = [path for path in wheels if path.endswith(_soname(package))]
    # cuda-pathfinder prefers a wheel too, but it can only tell by loading the library.
    return wheels[0] if len(wheels) == 1 else _ask_python(_ASK_PATHFINDER, *sys.path)


def _ask_python(code: str, *arguments: str) -> str:
    """Run `code` in a new Python process. Return what it prints, or "" if it fails."""
    import subprocess

    from kcache.util import processes

    with suppress(OSError, subprocess.SubprocessError):
        command = [processes.find_python(), "-P", "-c", code, *arguments]
        answer = subprocess.run(command, capture_output=True, check=True, timeout=60)
        return os.fsdecode(answer.stdout).strip()
    return ""


class Folders(NamedTuple):
    """The include folders that RawModule searches before and after the user's.

    `for_files` are CUDA runtime headers that this CuPy does not add. kcache searches them last, and
    only when it builds a kernel itself, never for a CuPy program's call.
    """

    before: tuple[str, ...]
    after: tuple[str, ...]
    for_files: tuple[str, ...] = ()


def folders(package: str, version: str, compiler: str) -> Folders:
    if not version:
        return Folders((), _runtime_headers())
    bundled = f"{package}/_core/include"
    cccl = tuple(f"{bundled}/cupy/_cccl/{name}" for name in ("cub", "thrust", "libcudacxx"))
    release, cuda = library_identity.release(version), library_identity.release(compiler)
    if release >= (14, 3):
        return Folders(cccl, (*_runtime_headers(), bundled))
    # Up to 14.0, CuPy brings a few of the runtime's headers for these releases, and adds no others.
    has_own_runtime = cuda in ((12, 0), (12, 1)) and release < (14, 1)
    after = [bundled, f"{bundled}/cupy/_cuda/cuda-12"] if has_own_runtime else [bundled]
    if release < (14,):
        after += [f"{root}/include" for root in cuda_path_of_cupy_13()]
        after += _headers_that_cupy_13_adds(package, cuda)
        if with_runtime_headers(after):
            return Folders(cccl, tuple(after))
    if has_own_runtime:
        return Folders(cccl, tuple(after), _runtime_headers())
    return Folders(cccl, (*after, *_runtime_headers()))


def with_runtime_headers(among: Iterable[str]) -> str:
    """Return the first of the folders that has the CUDA runtime's headers, or ""."""
    return next((folder for folder in among if os.path.exists(f"{folder}/vector_types.h")), "")


def _headers_that_cupy_13_adds(package: str, cuda: tuple[int, ...]) -> list[str]:
    if cuda < (12, 2):
        return []
    if _build_settings(package).get("packaging") == "conda":  # activated or not
        machine = os.uname().machine.replace("aarch64", "sbsa")
        return [f"{sys.prefix}/targets/{machine}-linux/include", f"{sys.prefix}/include"]
    wheel, folder = ("_cu12", "cuda_runtime") if cuda[0] == 12 else ("", f"cu{cuda[0]}")
    records = packages.files(f"nvidia_cuda_runtime{wheel}-{cuda[0]}.{cuda[1]}.*dist-info")
    return [f"{os.path.dirname(record)}/nvidia/{folder}/include" for record in records[:1]]


def _runtime_headers() -> tuple[str, ...]:
    wheels = packages.files(_WHEEL_HEADER, site.getsitepackages())
    if len(wheels) == 1:  # cuda-pathfinder would choose it too, but takes long to import
        return (os.path.dirname(wheels[0]),)
    from cuda import pathfinder

    with suppress(RuntimeError):
        if folder := pathfinder.find_nvidia_header_directory("cudart"):
            return (os.path.abspath(folder),)
    return ()


def cuda_path_of_cupy_13() -> tuple[str, ...]:
    import shutil

    nvcc = shutil.which("nvcc")
    roots = (os.environ.get("CUDA_PATH"), nvcc and f"{nvcc}/../..", "/usr/local/cuda")
    paths = (os.path.abspath(root) for root in roots if root)
    return tuple(filter(os.path.exists, paths))[:1]
