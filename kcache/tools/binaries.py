"""What a compiled binary holds: its kernels, its variables and its code."""

import re
import struct
from typing import NamedTuple

from kcache.tools import elf
from kcache.util import text

_OBJECT, _CUDA_OBJECT, _FUNCTION = 1, 13, 2
_IS_KERNEL = 0x10
# How NVRTC starts the names of what is static or in an anonymous namespace. The rest of such a
# name holds that of the source's file, and at times a checksum and the compiler's process id.
_PRIVATE = rb"_GLOBAL__N_|_INTERNAL_|__nv_static_"
_PRIVATE_NAME = re.compile(rb"(?<!\w)\w*?(?:%s)\w*" % _PRIVATE)
_VARYING = re.compile(rb"_[0-9a-f]{8}_|\d+")


class Resources(NamedTuple):
    """What one kernel needs of a GPU. The numbers are None for PTX."""

    name: str
    registers: int | None = None
    shared_bytes: int | None = None
    stack_bytes: int | None = None
    spill_store_bytes: int | None = None
    spill_load_bytes: int | None = None


def kernels(binary: bytes) -> list[str]:
    if not binary.startswith(elf.MAGIC):
        names = re.findall(rb"^[ \t.a-z]*\.entry\s+([\w$]+)", binary, re.MULTILINE)
        return sorted(name.decode() for name in names)
    symbols = elf.Elf(binary).symbols(".symtab")
    return sorted(s.name for s in symbols if s.type == _FUNCTION and s.other & _IS_KERNEL)


def resources(kernel: str, report: str, binary: bytes) -> Resources:
    """`report` is what `ptxas --verbose` said, if it was asked. For PTX, nothing is decided yet."""
    match = re.search(rf"properties for {re.escape(kernel)}\n(.*\n.*)", report)
    if not match:
        return _resources_in(binary, kernel) if binary.startswith(elf.MAGIC) else Resources(kernel)
    units = ("registers", "bytes smem", "bytes stack", "bytes spill stores", "bytes spill loads")
    numbers = (re.search(rf"(\d+) {unit}", match[1]) for unit in units)
    return Resources(kernel, *(int(number[1]) if number else 0 for number in numbers))


def _resources_in(binary: bytes, kernel: str) -> Resources:
    """Read them from the cubin. That does not count spills, but they need a stack."""
    cubin = elf.Elf(binary)
    names = [symbol.name for symbol in cubin.symbols(".symtab")]
    # Each of these attributes is its tag, its size, a symbol's number and a value.
    found = re.findall(rb"(?s)\x04([\x11\x2f])\x08\x00(.{8})", cubin.content(".nv.info"))
    rows = ((tag, *struct.unpack("<II", data)) for tag, data in found)
    values = {tag: value for tag, symbol, value in rows if names[symbol : symbol + 1] == [kernel]}
    registers, stack = values.get(b"\x2f"), values.get(b"\x11")
    shared = cubin.sections.get(f".nv.shared.{kernel}")
    spills = 0 if stack == 0 else None
    return Resources(kernel, registers, shared.size if shared else 0, stack, spills, spills)


def variables(binary: bytes) -> list[str]:
    if not binary.startswith(elf.MAGIC):
        names = re.findall(rb"^[ .a-z]*\.(?:global|const) .*? ([\w]+)\s*[\[=;]", binary, re.M)
        return sorted(name.decode() for name in names)
    symbols = elf.Elf(binary).symbols(".symtab")
    objects = (symbol.name for symbol in symbols if symbol.type in (_OBJECT, _CUDA_OBJECT))
    return sorted(name for name in objects if name.isidentifier())


def holds_source_name(binary: bytes, emit: str) -> bool:
    """Whether the name of the source's file is in a symbol. LTO IR can't be read, so it may be."""
    return emit == "ltoir" or bool(re.search(_PRIVATE, binary))


def holds_text(binary: bytes, string: str) -> bool:
    """PTX spells a string as a list of numbers."""
    data = text.encode(string)
    return data in binary or ", ".join(map(str, data)).encode() in binary


def code(binary: bytes) -> dict[str, bytes]:
    """The parts that run: a cubin's instructions and data, or all of anything else."""
    if not binary.startswith(elf.MAGIC):
        return {"": binary}
    cubin = elf.Elf(binary)
    prefixes = (".text.", ".nv.constant", ".nv.global.init")
    return {name: cubin.content(name) for name in cubin.sections if name.startswith(prefixes)}


def same_code(one: bytes, other: bytes) -> bool:
    """Whether two compiles agree, but for the names that NVRTC makes up anew in each process."""

    def steady(data: bytes) -> bytes:
        return _PRIVATE_NAME.sub(lambda name: _VARYING.sub(b"", name[0]), data)

    def parts(binary: bytes) -> list[tuple[bytes, bytes]]:
        return sorted((steady(name.encode()), steady(data)) for name, data in code(binary).items())

    return one == other or parts(one) == parts(other)
