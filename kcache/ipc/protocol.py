"""Messages between kcache's processes. docs/internals/formats.md has the whole protocol.

2 bytes   "KC"
2 bytes   the protocol's version
8 bytes   the lengths of the next two parts, 4 bytes each; all numbers are little-endian
head      a JSON object
payload   bytes: an entry's file, a C library call or its answer, or nothing
"""

import json
import struct
from _socket import MSG_NOSIGNAL, socket
from typing import Any

from kcache.util import errors

VERSION = 4
HEARTBEAT_SECONDS = 2  # how often a busy service sends a heartbeat

Head = dict[str, Any]

_MAGIC = b"KC"
_START = struct.Struct("<2sHII")
_MAX_BYTES = 1 << 30
# The errors that cross from one process to another. Subclasses come before their bases.
_ERRORS: dict[str, type[errors.KcacheError]] = {
    "unknown target": errors.UnknownTargetError,
    "uncacheable": errors.Uncacheable,
    "usage": errors.UsageError,
    "replaced": errors.CompilerReplacedError,
    "no compiler": errors.NoCompilerError,
    "internal": errors.InternalError,
    "other": errors.KcacheError,
}


class ProtocolError(ConnectionError):
    """The other side sent a malformed message, or uses another version of the protocol.

    Callers treat it as any other lost connection.
    """


def send(channel: socket, head: Head, payload: bytes = b"") -> None:
    data = json.dumps(head).encode()
    start = _START.pack(_MAGIC, VERSION, len(data), len(payload))
    channel.sendall(start + data + payload, MSG_NOSIGNAL)


def receive(channel: socket) -> tuple[Head, bytes]:
    """Read one message, and return its head and payload.

    Raise ConnectionError if the other side has gone, or the message is malformed.
    """
    magic, version, head_size, payload_size = _START.unpack(_read_exactly(channel, _START.size))
    if (magic, version) != (_MAGIC, VERSION) or head_size + payload_size > _MAX_BYTES:
        raise ProtocolError(f"this is version {VERSION} of kcache's protocol, and that was not")
    data, payload = _read_exactly(channel, head_size), _read_exactly(channel, payload_size)
    try:
        head = json.loads(data)
    except (ValueError, RecursionError):
        head = None
    if not isinstance(head, dict):
        raise ProtocolError("the head of a message must be a JSON object")
    return head, payload


def _read_exactly(channel: socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (part := channel.recv(min(size - len(data), 1 << 20))):
            raise ConnectionResetError("it ended")
        data += part
    return bytes(data)


def encode_error(error: Exception) -> Head:
    """Return the head that reports an error. Any but a KcacheError is sent as an InternalError."""
    for name, kind in _ERRORS.items():
        if isinstance(error, kind):
            return {"error": name, "details": error.args}
    return {"error": "internal", "details": [f"kcache failed: {error!r}"]}


def raise_if_error(head: Head) -> None:
    """Raise the error that a head from `encode_error` reports. Do nothing for any other head."""
    if "error" in head:
        raise _ERRORS.get(head["error"], errors.InternalError)(*head["details"])
