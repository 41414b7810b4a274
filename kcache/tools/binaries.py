"""Read the kernels, variables, resource usage and code of a cubin or of PTX."""

import re
import struct
from typing import NamedTuple

from kcache.tools import elf
from kcache.util import text

_OBJECT, _CUDA_OBJECT, _FUNCTION = 1, 13, 2
_IS_KERNEL = 0x10
# The prefixes that NVRTC gives to symbols that are static or in an anonymous namespace. The rest of
# such a symbol holds the source's file name, and sometimes a checksum and the compiler's process
# id.
_PRIVATE = rb"_GLOBAL__N_|_INTERNAL_|__nv_static_"
_PRIVATE_NAME = re.compile(rb"(?<!\w)\w*?(?:%s)\w*" % _PRIVATE)
_VARYING = re.compile(rb"_[0-9a-f]{8}_|\d+")


class Resources(NamedTuple):
    """What one kernel needs of a GPU. A number is None if it is unknown, as all are for PTX."""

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
    """Return a kernel's resource usage, from `report` or else from the cubin.

    `report` is the output of `ptxas --verbose`, and may be empty. PTX has no numbers yet.
    """
    match = re.search(rf"properties for {re.escape(kernel)}\n(.*\n.*)", report)
    if not match:
        return _resources_in(binary, kernel) if binary.startswith(elf.MAGIC) else Resources(kernel)
    units = ("registers", "bytes smem", "bytes stack", "bytes spill stores", "bytes spill loads")
    numbers = (re.search(rf"(\d+) {unit}", match[1]) for unit in units)
    return Resources(kernel, *(int(number[1]) if number else 0 for number in numbers))


def _resources_in(binary: bytes, kernel: str) -> Resources:
    """Read a kernel's resource usage from the cubin.

    A cubin does not count spills, so they are 0 for a kernel with no stack, and otherwise None.
    """
    cubin = elf.Elf(binary)
    names = [symbol.name for symbol in cubin.symbols(".symtab")]
    # An attribute is a tag, a size, a symbol's index and a value. The tag 0x2f is for registers,
    # and 0x11 for the stack.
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
    """Return whether a symbol may hold the source's file name.

    LTO IR can't be read, so the answer for it is always yes.
    """
    return emit == "ltoir" or bool(re.search(_PRIVATE, binary))


def holds_text(binary: bytes, string: str) -> bool:
    """Return whether the binary holds a string, as bytes or as PTX's list of numbers."""
    data = text.encode(string)
    return data in binary or ", ".join(map(str, data)).encode() in binary


def code(binary: bytes) -> dict[str, bytes]:
    """Return a cubin's instruction and data sections by name, or another binary whole under ""."""
    if not binary.startswith(elf.MAGIC):
        return {"": binary}
    cubin = elf.Elf(binary)
    prefixes = (".text.", ".nv.constant", ".nv.global.init")
    return {name: cubin.content(name) for name in cubin.sections if name.startswith(prefixes)}


def same_code(one: bytes, other: bytes) -> bool:
    """Return whether two cubins have equal instructions and data, or other binaries equal bytes.

    Numbers and checksums in the names of private symbols are ignored, since NVRTC varies them.
    """

    def normalized(data: bytes) -> bytes:
        return _PRIVATE_NAME.sub(lambda name: _VARYING.sub(b"", name[0]), data)

    def parts(binary: bytes) -> list[tuple[bytes, bytes]]:
        sections = code(binary).items()
        return sorted((normalized(name.encode()), normalized(data)) for name, data in sections)

    return one == other or parts(one) == parts(other)
