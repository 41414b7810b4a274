"""The NVRTC and the headers that this environment's CuPy uses, found without loading either."""

import glob
import hashlib
import importlib.util
import os
import re
import struct
import sys
from contextlib import suppress
from typing import NamedTuple

from kcache import options
from kcache.compiler import elf
from kcache.errors import NoCompilerError
from kcache.request import Site

INSTALL_HINT = "install the cuda12 or cuda13 extra, as in: pip install '.[cuda12]'"

_WHEEL_LIBRARIES = "nvidia/cu*/lib/libnvrtc.so.[0-9][0-9]"
_ASK_PATHFINDER = (
    "import sys; sys.path[:] = sys.argv[1:]; from cuda import pathfinder; "
    "print(pathfinder.load_nvidia_dynamic_lib('nvrtc').abs_path)"
)
_ASK_LOADER = (
    "import ctypes, sys; ctypes.CDLL(sys.argv[1]); "
    "print(next(l[l.index('/'):-1] for l in open('/proc/self/maps') if '/libnvrtc.so' in l))"
)


class Toolchain(NamedTuple):
    library: str
    compiler: str  # names one exact build, such as "NVRTC 12.9.86 (build 1f0c...)"
    cupy: str  # its version; empty if it is not installed
    before: tuple[str, ...]  # the folders that RawModule searches before the user's
    after: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.compiler.partition(" (")[0]

    @property
    def folders(self) -> tuple[str, ...]:
        return self.before + self.after

    def with_default_options(self, given: tuple[str, ...]) -> tuple[str, ...]:
        """`given` and what RawModule adds to them. Both are in canonical form."""
        added = ["--ftz=true", "--device-as-default-execution-space"]
        if not options.values(given, "--std"):
            added.append("--std=c++11" if self.cupy.startswith("13.") else "--std=c++17")
        return options.parse([*given, *added]).options

    def with_default_folders(self, site: Site) -> Site:
        search = dict.fromkeys((*self.before, *site.own_folders, *self.after))
        return site._replace(search=tuple(search), toolkit=self.folders)

    def moved_here(self, site: Site) -> Site:
        """A site from another environment, with this one's toolkit in place of its own."""
        return site if set(site.toolkit) <= set(self.folders) else self.with_default_folders(site)


def find() -> Toolchain:
    package, cupy = _cupy()
    library = _loaded_library(package, cupy) or _library_to_load(package, cupy)
    if not library:
        raise NoCompilerError(f"NVRTC is not installed; {INSTALL_HINT}")
    try:
        compiler = _identify(library)
    except (OSError, ValueError, struct.error) as error:
        raise NoCompilerError(f"can't read {library}: {error}; reinstall it") from None
    return Toolchain(library, compiler, cupy, *_folders(package, cupy, compiler))


def _cupy() -> tuple[str, str]:
    """CuPy's folder and version."""
    with suppress(OSError, ValueError):
        spec = importlib.util.find_spec("cupy")
        if spec and spec.origin:
            package = os.path.dirname(os.path.abspath(spec.origin))
            with open(f"{package}/_version.py") as file:
                if match := re.search(r"__version__ = ['\"](.+)['\"]", file.read()):
                    return package, match[1]
    return "", ""


def _loaded_library(package: str, cupy: str) -> str:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        loaded = {line[line.index("/") : -1] for line in maps if "/libnvrtc.so" in line}
    if cupy.startswith("13."):
        return min((path for path in loaded if _soname(package) in path), default="")
    if len(loaded) > 1:  # PyTorch may have brought another; pathfinder remembers which is CuPy's
        from cuda import pathfinder

        return str(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    return min(loaded, default="")


def _soname(package: str) -> str:
    """What CuPy 13 asks the system's loader for."""
    return f"libnvrtc.so.{13 if glob.glob(f'{glob.escape(package)}_cuda13x-*') else 12}"


def _library_to_load(package: str, cupy: str) -> str:
    if cupy.startswith("13.") and (library := _ask_python(_ASK_LOADER, _soname(package))):
        return library
    sites = [folder for folder in sys.path if folder.endswith("-packages")]
    wheels = [
        path for site in sites for path in glob.glob(f"{glob.escape(site)}/{_WHEEL_LIBRARIES}")
    ]
    # cuda-pathfinder prefers a wheel too, but it can only tell by loading the library.
    return wheels[0] if len(wheels) == 1 else _ask_python(_ASK_PATHFINDER, *sys.path)


def _ask_python(code: str, *arguments: str) -> str:
    import subprocess

    with suppress(OSError, subprocess.SubprocessError):
        command = [sys.executable, "-P", "-c", code, *arguments]
        answer = subprocess.run(command, capture_output=True, check=True, timeout=60)
        return os.fsdecode(answer.stdout).strip()
    return ""


def _identify(library: str) -> str:
    with elf.mapped(library) as file:
        build = file.content(".note.gnu.build-id")[16:].hex()
        version = file.search(".rodata", rb"compilation tools, release [\d.]+, V([\d.]+)")
    if not build:
        with open(library, "rb") as stream:
            build = hashlib.file_digest(stream, "sha256").hexdigest()[:40]
    return f"NVRTC {version or 'of unknown version'} (build {build})"


def _folders(package: str, cupy: str, compiler: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    runtime = _runtime_headers()
    if not cupy:
        return (), runtime
    bundled = f"{package}/_core/include"
    cccl = tuple(f"{bundled}/cupy/_cccl/{name}" for name in ("cub", "thrust", "libcudacxx"))
    release = tuple(map(int, re.findall(r"\d+", cupy)[:2]))
    if release >= (14, 3):
        return cccl, (*runtime, bundled)
    if compiler.startswith(("NVRTC 12.0.", "NVRTC 12.1.")):
        runtime = (f"{bundled}/cupy/_cuda/cuda-12", *runtime)
    return cccl, tuple(
        dict.fromkeys((bundled, *(_cuda_path() if release < (14,) else ()), *runtime))
    )


def _runtime_headers() -> tuple[str, ...]:
    from cuda import pathfinder

    with suppress(RuntimeError):
        if folder := pathfinder.find_nvidia_header_directory("cudart"):
            return (os.path.abspath(folder),)
    return ()


def _cuda_path() -> tuple[str, ...]:
    import shutil

    nvcc = shutil.which("nvcc")
    roots = (os.environ.get("CUDA_PATH"), nvcc and f"{nvcc}/../..", "/usr/local/cuda")
    paths = (os.path.abspath(root) for root in roots if root)
    return tuple(f"{path}/include" for path in paths if os.path.exists(path))[:1]
