"""What the C library and the desk say to each other: a list of fields, each with a letter."""

import struct
import zlib
from collections.abc import Iterable
from enum import StrEnum

from kcache.support import text
from kcache.support.errors import InternalError

Field = tuple[str, bytes]

SUCCESS = b"\0"  # as a status

_HEAD = struct.Struct("<cI")


class Given(StrEnum):
    """The fields of a call. native/client/letters.h has the same names."""

    FUNCTION = "f"  # its name
    ADDRESSES = "a"  # of the function, and of its caller
    FOLDER = "c"  # the working directory
    NOT_UNDERSTOOD = "y"  # a function's name, or nothing for a private one
    OPTION = "o"
    SOURCE = "s"
    NAME = "n"  # of the source, or of a link's input
    HEADER = "h"
    HEADER_NAME = "i"
    EXPRESSION = "e"  # a name expression
    KIND = "k"  # this starts a link's input, which has one of the next two
    DATA = "d"
    STAMP = "t"  # of its file


class Answered(StrEnum):
    """The fields of an answer. From CUBIN on, each is a getter's status and then its output."""

    STATUS = "S"  # with none, the real library compiles
    WARNINGS = "W"  # for stderr
    LOWERED_NAME = "E"  # a name expression, a NUL, and its lowered name
    CUBIN = "C"
    PTX = "P"
    LTO_IR = "I"
    LOG = "L"
    ERROR_LOG = "R"  # of a link


def texts(fields: Iterable[Field], letter: Given) -> list[str]:
    return [text.decode(data) for each, data in fields if each == letter]


def decode(data: bytes) -> list[Field]:
    fields, start = [], 0
    while start + _HEAD.size < len(data):
        letter, size = _HEAD.unpack_from(data, start)
        end = start + _HEAD.size + size
        fields.append((letter.decode("latin-1"), data[end - size : end]))
        start = end + 1
    if start != len(data):
        raise InternalError("a call was cut short")
    return fields


def encode(fields: Iterable[Field]) -> bytes:
    return b"".join(_HEAD.pack(k.encode(), len(data)) + data + b"\0" for k, data in fields)


def as_answer(fields: Iterable[Field]) -> bytes:
    """With a checksum, since the program will run what it holds."""
    data = encode(fields)
    return data + struct.pack("<I", zlib.adler32(data))
