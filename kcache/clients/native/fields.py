"""The messages between the C library and the proxy: lists of fields, each with a one-byte tag."""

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
    """The fields of a call. hatch_build.py generates C names for these tags and `AnswerTag`'s."""

    FUNCTION = "f"  # the name of the function that the program called
    ADDRESSES = "a"  # of the function, and of its caller
    FOLDER = "c"  # the working directory
    PROCESS = "p"  # distinguishes the process from an earlier one with the same id
    # Repeated: the environment when a link began, when the compiler was loaded, and now.
    ENVIRONMENT = "v"
    # Why kcache can't serve the call: mostly the name of a function that is unsupported or failed.
    # Empty if the program was created through a private entry point, which kcache does not see.
    NOT_UNDERSTOOD = "y"
    SECONDS_LOST = "z"  # the SECONDS_SAVED of a hit that the real library has compiled after all
    OPTION = "o"
    SOURCE = "s"
    NAME = "n"  # of the source, or of a link's input
    HEADER = "h"
    HEADER_NAME = "i"
    EXPRESSION = "e"  # a name expression
    LINK = "l"  # the link's handle
    CHAIN = "x"  # digest of the earlier inputs, which are not resent; only when adding an input
    IS_LIVE = "g"  # present if the real library has already compiled the link's PTX
    KIND = "k"  # starts a link's input, which also has a DATA or a FILE_DATA field
    DATA = "d"
    FILE_DATA = "t"  # the contents of an input file when it was added
    # For a compiler command, FUNCTION is the program's path, and each OPTION a word of the command.
    COMMAND = "m"  # the id of its process
    STREAMS = "w"  # where its stdout and stderr go; absent if either is closed
    ENDING = "u"  # after a miss: its wait status, CPU time in microseconds, and peak memory in KiB
    TRACE = "r"
    PRINTED = "1"  # repeated
    PRINTED_ERRORS = "2"


class AnswerTag(StrEnum):
    """The fields of an answer. From CUBIN on, each holds a getter's result, packed by `output`."""

    STATUS = "S"  # if this field is absent, the real library compiles
    WARNINGS = "W"  # kcache's own, for stderr
    STDOUT = "O"  # what the compiler wrote there
    STDERR = "D"
    SECONDS_SAVED = "Z"  # as text
    LOWERED_NAME = "E"  # a name expression, a NUL, and its lowered name
    NEXT_CHAIN = "X"  # the new CHAIN; the input may be held back from the real library
    SEND_ALL = "A"  # ask again, with every input of the link
    OUTPUT_PATH = "F"  # of a command that hits; one of the next three fields follows
    CONTENT = "T"
    EXECUTABLE = "U"
    REWRITTEN = "B"  # which keeps the mode of any file that is there
    VARIABLE = "V"  # repeated: the environment in which to run a command that has missed
    COUNTED = "N"  # the command is to run untouched, and has been counted as a bypass
    NEVER_ANSWERED = "-"  # for a getter whose output kcache does not store
    CUBIN = "C"
    PTX = "P"
    LTO_IR = "I"
    LOG = "L"
    ERROR_LOG = "R"  # of a link


def output(written: bytes, size: int | None = None, status: bytes = SUCCESS) -> bytes:
    """Pack what a getter such as nvrtcGetCUBIN gives: its status, a size, and the bytes written.

    `size` is what the matching ...Size function reports, by default the length of `written`.
    """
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
    """Encode the fields and append a checksum, since the program will run the code in them."""
    data = encode(fields)
    return data + struct.pack("<I", zlib.adler32(data))
