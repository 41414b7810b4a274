"""What the C library and the desk say to each other: a list of fields, each with a letter.

In a call:

f  the function's name                  a  its address, and its caller's
c  the working directory                y  a call that was not understood
s  the source                           n  its name, or that of a link's input
h  a header's text                      i  a header's name
o  an option                            e  a name expression
k  the kind of a link's input; then d, its data, or t, the stamp of its file

In an answer:

S  the status. With none, the real library compiles.
W  warnings, for stderr
E  a name expression, a NUL, and its lowered name
C, P, I, L, R  a getter's status, and then the cubin, PTX, LTO IR, log or a link's error log
"""

import struct
import zlib
from collections.abc import Iterable

from kcache.support.errors import InternalError

Field = tuple[str, bytes]

_HEAD = struct.Struct("<cI")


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
