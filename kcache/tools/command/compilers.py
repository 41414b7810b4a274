"""Identify the program of a command, and find the compilers that a recording may have run."""

import glob
import os
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from kcache.model.request import COMMAND, Compiler
from kcache.tools import elf, library_identity
from kcache.tools.nvcc import toolchain
from kcache.util import packages
from kcache.util.errors import NoCompilerError

NAME = r"nvcc|([\w.-]+-)?(gcc|g\+\+|cc|c\+\+)(-[\d.]+)?"

_GCC_VERSION = rb"\0(\d+\.\d\.\d)[ \0]"


def is_nvcc(path: str) -> bool:
    return path.endswith("nvcc")


def family(path: str) -> str:
    """Return nvcc, g++ or gcc, whichever the program at `path` is."""
    return "nvcc" if is_nvcc(path) else "g++" if "++" in os.path.basename(path) else "gcc"


def identify(path: str) -> Compiler:
    """Return the driver at `path`. The programs that it runs are among an entry's inputs."""
    try:
        return _identify(path, library_identity.signature(path))
    except OSError as error:
        raise NoCompilerError(f"can't read {path}: {error.strerror}") from None


@lru_cache(16)
def _identify(path: str, _signature: object) -> Compiler:
    build, version = library_identity.fingerprint(path)[-40:], ""
    with suppress(ValueError, LookupError, struct.error, OverflowError), elf.mapped(path) as file:
        version = file.search(".rodata", elf.CUDA_VERSION if is_nvcc(path) else _GCC_VERSION)
    name = f"{os.path.basename(path)} {version or 'of unknown version'}"
    return Compiler(COMMAND, path, f"{name} (build {build})")


def found_here(name: str) -> Iterator[str]:
    """Yield the compilers of this name that the environment leads to, the likeliest first."""
    if not re.fullmatch(NAME, name):
        return
    homes = [os.getenv("CUDA_HOME"), os.getenv("CUDA_PATH")]
    named = [os.path.dirname(os.getenv(variable, "")) for variable in ("NVCC", "CC", "CXX")]
    folders = [*(f"{home}/bin" for home in homes if home), *named, *os.get_exec_path()]
    folders += [f"{sys.prefix}/bin", *sorted(glob.glob("/usr/local/cuda*/bin"))]
    for folder in (*filter(os.path.isabs, folders), *packages.files("nvidia/*/bin")):
        if os.access(path := f"{folder}/{name}", os.X_OK):
            real = toolchain.real_program(path)
            if re.fullmatch(NAME, os.path.basename(real)):  # and not, say, a link to ccache
                yield path if real == os.path.realpath(path) else real


def is_found_here(path: str) -> bool:
    """Return whether `found_here` has this compiler. Its folder counts: nvcc reads files there."""
    folder, name = os.path.split(path)
    with suppress(OSError):
        return any(os.path.samefile(os.path.dirname(x), folder) for x in found_here(name))
    return False
