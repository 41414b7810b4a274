"""A ctypes wrapper for NVRTC. Workers load it by path, so that it is the build in the key."""

import ctypes
import mmap
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kcache.model import targets
from kcache.tools import elf
from kcache.util import text

_OUTPUTS = {"cubin": "CUBIN", targets.BOTH: "CUBIN", "ptx": "PTX", "ltoir": "LTOIR"}
_SOURCE_ERRORS = (5, 6)  # NVRTC_ERROR_INVALID_OPTION and NVRTC_ERROR_COMPILATION
# Some of NVRTC's phases report their own failures as errors in the kernel.
_TRANSIENT_ERROR = re.compile(
    r"(?im)^\S.*(out of memory|memory allocation fail|bad_alloc|internal (compiler )?error)"
)


class NvrtcOutput(NamedTuple):
    """What NVRTC gave for one program."""

    binary: bytes | None  # None if it failed
    lowered_names: dict[str, str]
    log: str
    has_source_error: bool = False  # the source or options are at fault, not a transient error
    ptx: bytes = b""  # if it was asked for beside a cubin


class Nvrtc:
    """One loaded NVRTC library."""

    def __init__(self, library: ctypes.CDLL, path: str, builtins: str = "") -> None:
        self.path = path
        self.library = library
        self.library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self.library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self.version = (major.value, minor.value)
        # Preload the builtins: NVRTC opens them by bare name, and some wheels give it no path.
        beside = f"{os.path.dirname(path)}/libnvrtc-builtins.so.{major.value}.{minor.value}"
        if os.path.exists(companion := builtins or beside):
            ctypes.CDLL(companion)

    def capabilities(self) -> list[int]:
        count = ctypes.c_int()
        self.library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        numbers = (ctypes.c_int * count.value)()
        self.library.nvrtcGetSupportedArchs(numbers)
        return list(numbers)

    def reserve_pch_heap(self, size: int) -> bool:
        """Set the size of the PCH heap. Return False if that fails or this NVRTC has no PCH."""
        reserve = getattr(self.library, "nvrtcSetPCHHeapSize", None)
        return reserve is not None and reserve(ctypes.c_size_t(size)) == 0

    def compile(
        self,
        source: str,
        name: str,
        options: Sequence[str],
        emit: str,
        name_expressions: Sequence[str] = (),
        headers: Sequence[tuple[str, str]] = (),
    ) -> NvrtcOutput:
        library, program = self.library, ctypes.c_void_p()
        names, texts = _strings([name for name, _ in headers]), _strings([t for _, t in headers])
        status = library.nvrtcCreateProgram(
            ctypes.byref(program), text.encode(source), text.encode(name), len(names), texts, names
        )
        if status:
            return NvrtcOutput(None, {}, library.nvrtcGetErrorString(status).decode())
        try:
            for expression in name_expressions:
                library.nvrtcAddNameExpression(program, text.encode(expression))
            status = library.nvrtcCompileProgram(program, len(options), _strings(options))
            # ptxas's output ends with an extra NUL. Keep it only for programs that call NVRTC.
            log = text.decode(self._output(program, "ProgramLog")).removesuffix("\0")
            log = log if emit == targets.BOTH else log.rstrip("\0")
            if status:
                log = log or library.nvrtcGetErrorString(status).decode()
                has_source_error = status in _SOURCE_ERRORS and not _TRANSIENT_ERROR.search(log)
                return NvrtcOutput(None, {}, log, has_source_error)
            lowered = {name: self._lowered(program, name) for name in name_expressions}
            binary = self._output(program, _OUTPUTS[emit])
            binary = binary.rstrip(b"\0") if emit == "ptx" else binary
            ptx = self._output(program, "PTX").rstrip(b"\0") if emit == targets.BOTH else b""
            return NvrtcOutput(binary, lowered, log, ptx=ptx)
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))

    def _output(self, program: ctypes.c_void_p, kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(self.library, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(self.library, f"nvrtcGet{kind}")(program, buffer)
        return buffer.raw

    def _lowered(self, program: ctypes.c_void_p, expression: str) -> str:
        name = ctypes.c_char_p()
        self.library.nvrtcGetLoweredName(program, text.encode(expression), ctypes.byref(name))
        return (name.value or b"").decode()


def _strings(values: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(values))(*map(text.encode, values))


libc = ctypes.CDLL(None, use_errno=True)

_RTLD_DI_LINKMAP = 2


def interpose(library: ctypes.CDLL, path: str, replacements: Mapping[str, Any]) -> None:
    """Redirect the library's calls of imported functions, by patching its global offset table.

    `replacements` are ctypes callbacks by function name. The caller must keep them alive.
    """
    link_map = ctypes.POINTER(ctypes.c_size_t)()
    dlinfo = getattr(libc, "dlinfo", None) or ctypes.CDLL("libdl.so.2").dlinfo
    if dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map)):
        raise OSError(f"can't tell where {path} is loaded")
    with elf.mapped(path) as file:
        slots = [(name, link_map[0] + at) for name, at in file.imports() if name in replacements]
    for name, slot in slots:
        page = ctypes.c_void_p(slot - slot % mmap.PAGESIZE)
        if libc.mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_WRITE):
            raise OSError(ctypes.get_errno(), f"can't redirect {name}")
        pointer = ctypes.cast(replacements[name], ctypes.c_void_p)
        ctypes.c_void_p.from_address(slot).value = pointer.value
