"""The libraries whose cache folders `--folder` knows by name."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from kcache.util.errors import UsageError, suggestion


class Library(NamedTuple):
    """A library that keeps what it compiles in a folder."""

    title: str
    variable: str  # which moves its folder
    package: str = ""  # as pip knows it
    module: str = ""  # whose import an audit notices; empty if a client or the C library does that
    defaults: Mapping[str, str] = {}  # more variables to set, unless the user has
    holds: tuple[str, ...] = ()  # the frameworks whose own folders it keeps inside its folder


_FOR_JAX = {
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    # XLA's own caches would put the folder's path into each of JAX's keys.
    "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none",
}
LIBRARIES = {
    "vllm": Library("vLLM", "VLLM_CACHE_ROOT", "vllm", "vllm", holds=("inductor", "triton")),
    "tilelang": Library("TileLang", "TILELANG_CACHE_DIR", "tilelang", "tilelang"),
    "warp": Library("Warp", "WARP_CACHE_PATH", "warp-lang", "warp"),
    "cute": Library("CuTe DSL", "CUTE_DSL_CACHE_DIR", "nvidia-cutlass-dsl", "cutlass.cute"),
    "cutile": Library("cuTile", "CUDA_TILE_CACHE_DIR", "cuda-tile", "cuda.tile"),
    "numba": Library("numba", "NUMBA_CACHE_DIR", "numba", "numba"),
    "driver": Library("the driver", "CUDA_CACHE_PATH"),
    "jax": Library("JAX", "JAX_COMPILATION_CACHE_DIR", "jaxlib", defaults=_FOR_JAX),
    "inductor": Library("PyTorch", "TORCHINDUCTOR_CACHE_DIR", "torch", holds=("triton",)),
    "triton": Library("Triton", "TRITON_CACHE_DIR", "triton"),
}


def name_of(word: str) -> str:
    """Return a library's name, or a path as a release holds it: with a slash, and ~ for the home.

    Raise UsageError for a word that is neither, since it may be a misspelled library.
    """
    plain = re.sub("[-_ ]", "", word.lower()).removesuffix("dsl")
    if plain in LIBRARIES:
        return plain
    if "/" not in word and not os.path.isdir(os.path.expanduser(word)):
        problem = f"{word!r} is no library and no folder (for a new one, write ./{word})"
        raise UsageError(f"--folder: {problem}; {suggestion(plain, LIBRARIES)}")
    path, home = os.path.normpath(os.path.expanduser(word)), os.path.expanduser("~").rstrip("/")
    if home and path.startswith(f"{home}/"):
        return f"~{path.removeprefix(home)}"
    return path if path.startswith(("/", "../")) else f"./{path}"


def identity(name: str) -> str:
    """Return a folder's library and its version, to stand for an entry's compiler."""
    return f"{name} {_version(name)}".rstrip() if name in LIBRARIES else "folder"


def _version(name: str) -> str:
    """Return the version of a folder's library in this Python, or "" if that is not known."""
    if name == "driver":
        with suppress(OSError), open("/proc/driver/nvidia/version") as file:
            return "".join(re.findall(r"\d+\.[\d.]+", file.readline())[:1])
    from kcache.inputs import source_versions  # which would delay the start of every check

    installed = source_versions.of_installed(LIBRARIES[name].package)
    return installed.version if installed else ""


def variables(name: str, path: str) -> dict[str, str]:
    """Return the variables that make a folder's library use `path`."""
    library = LIBRARIES[name]
    unset = {k: v for k, v in library.defaults.items() if not os.environ.get(k)}
    return {library.variable: path} | unset


def watched_imports() -> str:
    """Return words for the import hook, which then logs each library that the program imports."""
    return " ".join(f"{each.module}=@{name}" for name, each in LIBRARIES.items() if each.module)
