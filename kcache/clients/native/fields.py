"""What the C library and the desk say to each other: a list of fields, each with a letter."""

import struct
import zlib
from collections.abc import Iterable
from enum import StrEnum

from kcache.util import text
from kcache.util.errors import InternalError

Field = tuple[str, bytes]

SUCCESS = b"\0"  # as a status

_HEAD = struct.Struct("<cI")


class CallTag(StrEnum):
    """The fields of a call. A build writes these tags and an answer's to native/client/tags.h."""

    FUNCTION = "f"  # its name
    ADDRESSES = "a"  # of the function, and of its caller
    FOLDER = "c"  # the working directory
    PROCESS = "p"  # tells the process from an earlier one with the same id
    ENVIRONMENT = "v"  # at the start of a link, at the compiler's loading, and last the present one
    NOT_UNDERSTOOD = "y"  # a function's name, or nothing for a private one
    SECONDS_LOST = "z"  # the SECONDS_SAVED of a hit that the real library has compiled after all
    OPTION = "o"
    SOURCE = "s"
    NAME = "n"  # of the source, or of a link's input
    HEADER = "h"
    HEADER_NAME = "i"
    EXPRESSION = "e"  # a name expression
    LINK = "l"  # its handle
    CHAIN = "x"  # of the inputs that this call leaves out; only a call that adds an input has one
    IS_LIVE = "g"  # the real library has compiled the link's PTX
    KIND = "k"  # this starts a link's input, which has one of the next two
    DATA = "d"
    FILE_DATA = "t"  # what its file held when it was added


class AnswerTag(StrEnum):
    """The fields of an answer. From CUBIN on, each is what `output` returns."""

    STATUS = "S"  # with none, the real library compiles
    WARNINGS = "W"  # kcache's own, for stderr
    STDOUT = "O"  # what the compiler wrote there
    STDERR = "D"
    SECONDS_SAVED = "Z"  # as text
    LOWERED_NAME = "E"  # a name expression, a NUL, and its lowered name
    NEXT_CHAIN = "X"  # the input may be held back, and this is the chain with it
    SEND_ALL = "A"  # ask again, with every input of the link
    NEVER_ANSWERED = "-"  # for a getter whose output kcache does not store
    CUBIN = "C"
    PTX = "P"
    LTO_IR = "I"
    LOG = "L"
    ERROR_LOG = "R"  # of a link


def output(written: bytes, size: int | None = None, status: bytes = SUCCESS) -> bytes:
    """Return a getter's status, the size that it reports, and the bytes that it writes."""
    return status + struct.pack("<Q", len(written) if size is None else size) + written


def texts(fields: Iterable[Field], tag: CallTag) -> list[str]:
    return [text.decode(data) for each, data in fields if each == tag]


def decode(data: bytes) -> list[Field]:
    fields, start = [], 0
    while start + _HEAD.size < len(data):
        tag, size = _HEAD.unpack_from(data, start)
        end = start + _HEAD.size + size
        fields.append((tag.decode("latin-1"), data[end - size : end]))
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
