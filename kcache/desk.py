"""The desk: the process that answers the C library, for the programs under one `kcache run`.

It is to them what the drop-in is to CuPy. It serves their hits, and asks the service for the rest.
"""

import logging
import os
import sys
from _socket import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context

from kcache.api import Parts
from kcache.clients.native import fields
from kcache.clients.native.client import NativeClient
from kcache.engine import comparison
from kcache.inputs import settings
from kcache.service.connection import Cancel
from kcache.service.orders import Verb
from kcache.service.protocol import Head
from kcache.service.server import TICK_SECONDS, Caller, Server
from kcache.support import logs, text

_MOST_CALLS_AT_ONCE = 1024


def main(listener: socket, first_client: str) -> None:
    pid, token = first_client.split()
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as command:
        # The store remembers what each program asks for, and knows a program by its command.
        sys.orig_argv = ["", *os.fsdecode(command.read()).split("\0")]
    Server(listener, Desk(Parts(settings.load())), (int(pid), token)).serve()


class Desk:
    """The `Handler` of its server."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._client = NativeClient(parts.engine, parts.client)
        self._threads = ThreadPoolExecutor(_MOST_CALLS_AT_ONCE)

    def handle(self, verb: Verb, head: Head, payload: bytes, caller: Caller) -> tuple[Head, bytes]:
        """Another thread does the work, so that this one can send heartbeats."""
        cancel = Cancel()
        work = self._threads.submit(Context().run, self._answer, caller.pid, payload, cancel)
        try:
            while True:
                with suppress(TimeoutError):
                    return {}, work.result(TICK_SECONDS)
                caller.check()
        finally:
            cancel.set()

    def _answer(self, pid: int, payload: bytes, cancel: Cancel) -> bytes:
        call, records = fields.decode(payload), list[logging.LogRecord]()
        logs.held_back.set(records)
        comparison.readers_cwd.set(os.fsdecode(dict(call).get(fields.Given.FOLDER, b"")))
        answer = self._client.answer(pid, call, cancel)
        level = logging.getLevelNamesMapping()[self._parts.settings.log.upper()]
        said = "".join(logs.line(record) for record in records if record.levelno >= level)
        return fields.as_answer([*answer, (fields.Answered.WARNINGS, text.encode(said))])

    def tidy(self, idle_seconds: float) -> None:
        pass

    def is_busy(self) -> bool:
        """While recording, it stays, since a later link may need what it remembers."""
        return self._parts.engine.witness.is_recording

    def close(self) -> None:
        self._parts.engine.close()
