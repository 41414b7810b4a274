"""Messages between kcache and its workers: a JSON object, then optional bytes."""

import json
import socket
import struct
from typing import Any

_LENGTHS = struct.Struct("<QQ")


def send(channel: socket.socket, message: dict[str, Any], payload: bytes = b"") -> None:
    head = json.dumps(message).encode()
    channel.sendall(_LENGTHS.pack(len(head), len(payload)) + head + payload, socket.MSG_NOSIGNAL)


def receive(channel: socket.socket) -> tuple[dict[str, Any], bytes]:
    """Raises ConnectionError once the other side is gone."""
    head, payload = _LENGTHS.unpack(_exactly(channel, _LENGTHS.size))
    return json.loads(_exactly(channel, head)), _exactly(channel, payload)


def _exactly(channel: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (part := channel.recv(min(size - len(data), 1 << 20))):
            raise ConnectionResetError
        data += part
    return bytes(data)
