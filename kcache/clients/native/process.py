"""Which files two addresses in a program belong to: the compiler, and the library that called."""

import os
import re

from kcache.support.errors import CompilerReplacedError, InternalError

_DELETED = " (deleted)"
# Those whose file does not say what people call them.
_KNOWN = (
    (r"/libffi[^/]*$|/_ctypes[^/]*$", "ctypes"),
    (r"/cupy(_backends|x)?/", "cupy"),
    (r"/cuda/(bindings|core|compute)/", r"cuda.\1"),
    (r"/libcccl[^/]*$", "cuda.compute"),
    (r"/lib(torch|cudnn|cufft|OpenMM)[^/]*$", r"\1"),
)


def files_at(pid: int, compiler: int, caller: int) -> tuple[str, str]:
    found: dict[int, str] = {}
    try:
        with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
            for line in (line for line in maps if " r-xp " in line or " rwxp " in line):
                span, *_, path = line[:-1].split(maxsplit=5)
                start, end = (int(number, 16) for number in span.split("-"))
                found |= {address: path for address in (compiler, caller) if start <= address < end}
    except OSError as error:
        raise InternalError(f"can't tell which compiler is loaded: {error.strerror}") from None
    if (library := found.get(compiler, "")).endswith(_DELETED):
        raise CompilerReplacedError(library.removesuffix(_DELETED))
    return library, found.get(caller, "")


def client_name(path: str) -> str:
    """A package's name, or else that of the library or the program."""
    for pattern, name in _KNOWN:
        if match := re.search(pattern, path):
            return match.expand(name).lower()
    package = re.search(r"-packages/(\w+)/", path)
    name = package[1] if package else os.path.basename(path).removeprefix("lib").partition(".")[0]
    return re.sub(r"[^\w.+-]", "_", name, flags=re.ASCII) if "/" in path and name else "unknown"
