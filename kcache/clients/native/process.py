"""Tell from a program's memory map which compiler library was called, and by which client."""

import os
import re
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from kcache.util.errors import CompilerReplacedError, InternalError

_DELETED = " (deleted)"
# Path patterns and names, for clients whose usual name is not that of their file.
_KNOWN = (
    (r"/libffi[^/]*$|/_ctypes[^/]*$", "ctypes"),
    (r"/cupy_backends/cuda/", "cupy"),
    (r"/cuda/(bindings|core|compute)/.*\.so", r"cuda.\1"),
    (r"/libcccl[^/]*$", "cuda.compute"),
    (r"/lib(torch|cudnn|cufft|OpenMM)[^/]*$", r"\1"),
)


class Files(NamedTuple):
    """The files behind one call: the compiler library, its caller, and NVRTC's builtins.

    A path is "" if it is unknown, and ends in " (deleted)" if the file was removed or replaced.
    """

    library: str
    caller: str
    builtins: tuple[str, ...] = ()  # the libnvrtc-builtins files that the program has loaded

    def checked_library(self) -> str:
        if not self.library:
            raise InternalError("can't tell from /proc which compiler is loaded")
        if self.library.endswith(_DELETED):
            raise CompilerReplacedError(self.library.removesuffix(_DELETED))
        return self.library


def files_at(pid: int, library_address: int, caller_address: int) -> Files:
    """Return the files at these two code addresses in process `pid`, and its NVRTC builtins."""
    found, builtins = dict.fromkeys((library_address, caller_address), ""), []
    with suppress(OSError), open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
        for line in (line for line in maps if " r-xp " in line or " rwxp " in line):
            span, *_, path = line[:-1].split(maxsplit=5)
            start, end = (int(number, 16) for number in span.split("-"))
            found |= {address: path for address in found if start <= address < end}
            if "/libnvrtc-builtins." in path:
                builtins.append(path)
    return Files(found[library_address], found[caller_address], tuple(builtins))


@lru_cache(64)
def client_name(path: str) -> str:
    """Return a client's name, such as "torch", from the path of the file that called the compiler.

    That is a name in `_KNOWN`, the file's Python package, its own base name, or "unknown".
    """
    for pattern, name in _KNOWN:
        if match := re.search(pattern, path):
            return match.expand(name).lower()
    package = re.search(r"-packages/(\w+)/", path)
    name = package[1] if package else os.path.basename(path).removeprefix("lib").partition(".")[0]
    return re.sub(r"[^\w.+-]", "_", name, flags=re.ASCII) if "/" in path and name else "unknown"
