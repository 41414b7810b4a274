"""Just enough of 64-bit little-endian ELF to read the compilers and their cubins."""

import mmap
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

MAGIC = b"\x7fELF"
CUDA_VERSION = rb"compilation tools, release [\d.]+, V([\d.]+)"  # in each compiler's .rodata

_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
# The magic number; the offsets of the tables of segments and of sections; for each of those, the
# size and number of its rows; and the number of the section that holds the sections' names.
_HEADER = struct.Struct("<4s28xQQ6xHHHHH")
_RELOCATION = struct.Struct("<QIIq")
_NO_BITS = 8


class Section(NamedTuple):
    """Where a section lies in the file. For a symbol table, `link` indexes its string table."""

    type: int
    offset: int
    size: int
    link: int


class Symbol(NamedTuple):
    """One row of a symbol table."""

    name: str
    type: int
    other: int
    size: int


class Elf:
    """A file's sections, symbols and imports, read in place."""

    def __init__(self, data: bytes | mmap.mmap) -> None:
        self._data = data
        _, _, table, _, _, _, count, names = _HEADER.unpack_from(data)
        rows = [_SECTION.unpack_from(data, table + i * _SECTION.size) for i in range(count)]
        self._numbered = [Section(row[1], row[4], row[5], row[6]) for row in rows]
        self.sections = {
            self._name(names, row[0]): section
            for row, section in zip(rows, self._numbered, strict=True)
        }

    def content(self, name: str) -> bytes:
        section = self.sections.get(name)
        if section is None or section.type == _NO_BITS:
            return b""
        return self._data[section.offset : section.offset + section.size]

    def search(self, name: str, pattern: bytes) -> str:
        """Return group 1 of the pattern's first match in section `name`, or "" if none matches.

        Raise KeyError if there is no such section. The section is not copied.
        """
        _, offset, size, _ = self.sections[name]
        match = re.compile(pattern).search(self._data, offset, offset + size)
        return match[1].decode() if match else ""

    def symbols(self, table: str) -> list[Symbol]:
        return [
            Symbol(self._name(self.sections[table].link, name), info & 15, other, size)
            for name, info, other, _, _, size in _SYMBOL.iter_unpack(self.content(table))
        ]

    def imports(self) -> Iterator[tuple[str, int]]:
        """Yield the symbol name of each dynamic relocation, and where the loader puts its pointer.

        That address is relative to the library's load address. A name may occur more than once.
        """
        symbols = self.symbols(".dynsym")
        for name in self.sections.keys() & {".rela.plt", ".rela.dyn"}:
            section = self.sections[name]
            # Go backwards: the relocations with a symbol come last, after 200,000 without one.
            for start in reversed(range(0, section.size, _RELOCATION.size)):
                address, _, symbol, _ = _RELOCATION.unpack_from(self._data, section.offset + start)
                if symbol:
                    yield symbols[symbol].name, address
                elif name == ".rela.dyn":
                    break

    def _name(self, table: int, offset: int) -> str:
        start = self._numbered[table].offset + offset
        return self._data[start : self._data.find(b"\0", start)].decode(errors="replace")


@contextmanager
def mapped(path: str) -> Iterator[Elf]:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        yield Elf(data)


def is_whole(data: bytes) -> bool:
    """Return whether `data` is an ELF file that reaches the end of its last table."""
    if len(data) < _HEADER.size:
        return False
    magic, segments, sections, *sizes, _ = _HEADER.unpack_from(data)
    end = max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
    return bool(magic == b"\x7fELF" and end <= len(data))
