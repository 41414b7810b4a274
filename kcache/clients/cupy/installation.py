"""The NVRTC and the headers that this environment's CuPy uses, found without loading either."""

import glob
import hashlib
import importlib.util
import json
import os
import re
import struct
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from kcache.model.request import Site
from kcache.support.errors import CompilerReplacedError, NoCompilerError
from kcache.tools import elf
from kcache.tools.nvrtc import options

INSTALL_HINT = "install the cuda12 or cuda13 extra, as in: pip install '.[cuda12]'"

_WHEEL_LIBRARIES = "nvidia/cu*/lib/libnvrtc.so.[0-9][0-9]"
_DELETED = " (deleted)"  # how /proc marks a loaded file that was removed or replaced
_ASK_PATHFINDER = (
    "import sys; sys.path[:] = sys.argv[1:]; from cuda import pathfinder; "
    "print(pathfinder.load_nvidia_dynamic_lib('nvrtc').abs_path)"
)
_PRINT_LOADED = (
    "print(next(l[l.index('/'):-1] for l in open('/proc/self/maps') if '/libnvrtc.so' in l))"
)
_ASK_LOADER = f"import ctypes, sys; ctypes.CDLL(sys.argv[1]); {_PRINT_LOADED}"
_ASK_CUPY = (
    "import sys; sys.path[:] = sys.argv[1:]; from cupy.cuda import nvrtc; nvrtc.getVersion(); "
    + _PRINT_LOADED
)


class Toolchain(NamedTuple):
    library: str
    compiler: str  # names one exact build, such as "NVRTC 12.9.86 (build 1f0c...)"
    cupy: str  # its version; empty if it is not installed
    before: tuple[str, ...]  # the folders that RawModule searches before the user's
    after: tuple[str, ...]
    stamp: tuple[int, ...] = ()  # of the library's file, when it was identified

    @property
    def is_replaced(self) -> bool:
        return _stamp(self.library) != self.stamp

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
        return self.placed(site._replace(search=(*self.before, *site.search, *self.after)))

    def placed(self, site: Site) -> Site:
        """The site, with those of its folders marked that are this toolkit's."""
        return site._replace(toolkit=tuple(f for f in self.folders if f in site.search))

    def moved_here(self, site: Site) -> Site:
        """A site from another environment, with this one's toolkit in place of its own."""
        if set(site.toolkit) <= set(self.folders):
            return site
        return self.with_default_folders(site._replace(search=site.own_folders))


def find(afresh: bool = False) -> Toolchain:
    """With `afresh`, what a new process would load, whatever this one has loaded."""
    package, cupy = _cupy()
    library = (not afresh and _loaded_library(package, cupy)) or _library_to_load(package, cupy)
    if not library:
        raise NoCompilerError(f"NVRTC is not installed; {INSTALL_HINT}")
    if library.endswith(_DELETED):
        raise CompilerReplacedError(library.removesuffix(_DELETED))
    stamp, compiler = _stamp(library), identify(library)
    return Toolchain(library, compiler, cupy, *_folders(package, cupy, compiler), stamp)


def library_of_cupy() -> str:
    """The NVRTC that CuPy loads in a new process. Empty if it can't load any."""
    return _ask_python(_ASK_CUPY, *sys.path)


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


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
    return f"libnvrtc.so.{_build_settings(package).get('cuda', '12').partition('.')[0]}"


def _build_settings(package: str) -> dict[str, Any]:
    """What CuPy 13 says of itself: its CUDA, and whether pip or conda packaged it."""
    with suppress(OSError, ValueError), open(f"{package}/.data/_wheel.json", "rb") as file:
        return dict(json.load(file))
    return {}


def _library_to_load(package: str, cupy: str) -> str:
    if cupy.startswith("13.") and (library := _ask_python(_ASK_LOADER, _soname(package))):
        return library
    wheels = _installed(_WHEEL_LIBRARIES)
    if cupy.startswith("13."):
        wheels = [path for path in wheels if path.endswith(_soname(package))]
    # cuda-pathfinder prefers a wheel too, but it can only tell by loading the library.
    return wheels[0] if len(wheels) == 1 else _ask_python(_ASK_PATHFINDER, *sys.path)


def _installed(pattern: str) -> list[str]:
    sites = [folder for folder in sys.path if folder.endswith("-packages")]
    return [path for site in sites for path in glob.glob(f"{glob.escape(site)}/{pattern}")]


def _ask_python(code: str, *arguments: str) -> str:
    import subprocess

    with suppress(OSError, subprocess.SubprocessError):
        command = [sys.executable, "-P", "-c", code, *arguments]
        answer = subprocess.run(command, capture_output=True, check=True, timeout=60)
        return os.fsdecode(answer.stdout).strip()
    return ""


def identify(library: str) -> str:
    """The name of one exact build."""
    try:
        with elf.mapped(library) as file:
            build = file.content(".note.gnu.build-id")[16:].hex()
            version = file.search(".rodata", rb"compilation tools, release [\d.]+, V([\d.]+)")
        if not build:
            with open(library, "rb") as stream:
                build = hashlib.file_digest(stream, "sha256").hexdigest()[:40]
    except (OSError, ValueError, LookupError, struct.error) as error:
        raise NoCompilerError(f"can't read {library}: {error}; reinstall it") from None
    return f"NVRTC {version or 'of unknown version'} (build {build})"


def _folders(package: str, cupy: str, compiler: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if not cupy:
        return (), _runtime_headers()
    bundled = f"{package}/_core/include"
    cccl = tuple(f"{bundled}/cupy/_cccl/{name}" for name in ("cub", "thrust", "libcudacxx"))
    release, cuda = _release(cupy), _release(compiler)
    if release >= (14, 3):
        return cccl, (*_runtime_headers(), bundled)
    after = [bundled, f"{bundled}/cupy/_cuda/cuda-12"] if cuda in ((12, 0), (12, 1)) else [bundled]
    if release < (14,):
        after += [*_cuda_path(), *_headers_that_cupy_13_adds(package, cuda)]
        if any(os.path.exists(f"{folder}/vector_types.h") for folder in after):
            return cccl, tuple(after)
    return cccl, (*after, *_runtime_headers())


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _headers_that_cupy_13_adds(package: str, cuda: tuple[int, ...]) -> list[str]:
    if cuda < (12, 2):
        return []
    if _build_settings(package).get("packaging") == "conda":  # active or not
        machine = os.uname().machine.replace("aarch64", "sbsa")
        return [f"{sys.prefix}/targets/{machine}-linux/include", f"{sys.prefix}/include"]
    wheel, folder = ("_cu12", "cuda_runtime") if cuda[0] == 12 else ("", f"cu{cuda[0]}")
    records = _installed(f"nvidia_cuda_runtime{wheel}-{cuda[0]}.{cuda[1]}.*dist-info")
    return [f"{os.path.dirname(record)}/nvidia/{folder}/include" for record in records[:1]]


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
