"""The proxy: the process that answers the C library, for the programs under one `kcache run`.

The proxy does for those programs what the drop-in does for CuPy: it serves hits, and sends misses
to the service. Each calling process gets its own `Components`, as it would with the drop-in. So the
settings are read when that process first compiles.
"""

import logging
import math
import os
import threading
from _socket import socket
from contextlib import suppress
from contextvars import Context
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from kcache import settings
from kcache.clients.components import Components
from kcache.clients.native import fields
from kcache.clients.native.fields import AnswerTag, CallTag, Field
from kcache.ipc import run_state
from kcache.ipc.connection import Cancel
from kcache.ipc.messages import MessageType
from kcache.ipc.protocol import Head
from kcache.ipc.server import IDLE_SECONDS, Peer, Server
from kcache.model.request import COMMANDS
from kcache.util import logs, processes, text
from kcache.util.caller import CallerContext, current
from kcache.util.errors import Cancelled, UsageError

if TYPE_CHECKING:  # each is imported for its first call
    from kcache.clients.commands.handler import CommandHandler
    from kcache.clients.native.handler import CallHandler, Producers


def main(listener: socket, first_client: str) -> None:
    pid, token = first_client.split()
    # While recording it stays, since a link's record must say which compiles made its inputs.
    idle_seconds = math.inf if run_state.RECORDING in os.environ else IDLE_SECONDS
    Server(listener, Proxy(), (int(pid), token), idle_seconds).serve()


class _CallerState(NamedTuple):
    """What the proxy keeps for one calling process."""

    instance: bytes  # distinguishes the process from an earlier one with the same id
    handler: "CallHandler"


class Proxy:
    """The server's `Handler`: passes each call to the `CallHandler` of the calling process."""

    def __init__(self) -> None:
        self._callers: dict[int, _CallerState] = {}  # by process id
        self._lock = threading.Lock()
        # Shared by all callers, since one process may link what another has compiled.
        self._producers: Producers | None = None
        self._open_calls: dict[Peer, Cancel] = {}
        self._checking = threading.Lock()
        self._warnings = logs.Warnings()
        self._commands: CommandHandler | None = None
        logs.set_up(None)

    def handle(
        self, message_type: MessageType, head: Head, payload: bytes, peer: Peer
    ) -> tuple[Head, bytes]:
        if message_type is MessageType.LEAVE:  # the process waits for this, and then ends
            if state := self._callers.pop(peer.pid, None):
                state.handler.components.close()
            return {}, b""
        cancel = self._open_calls[peer] = Cancel()
        try:
            return {}, Context().run(self._answer, peer.pid, payload, cancel)
        finally:
            with self._checking:  # so that no heartbeat is sent in the middle of the answer
                del self._open_calls[peer]

    def _answer(self, pid: int, payload: bytes, cancel: Cancel) -> bytes:
        call, records = fields.decode(payload), list[logging.LogRecord]()
        logs.held_back.set(records)
        cwd = os.fsdecode(dict(call).get(CallTag.FOLDER, b""))
        environments = [_variables(data) for tag, data in call if tag == CallTag.ENVIRONMENT]
        current.set(CallerContext(cwd, environments=environments))
        answer, level = list[Field](), "warning"
        is_a_command = call[0][0] == CallTag.COMMAND
        try:
            if is_a_command:
                handler: CallHandler | CommandHandler = self._command_handler()
            else:
                handler = self._state_of(pid, dict(call)[CallTag.PROCESS]).handler
        except (UsageError, OSError) as error:
            self._warnings.once(f"{error}; the program will compile by itself")
            run_state.set_flag(run_state.LOST_A_CALL)
        else:
            level = handler.components.settings.log
            # An enabled environment loads the C library without reading the settings.
            if (
                COMMANDS if is_a_command else "native"
            ) in handler.components.settings.enabled_clients:
                answer = handler.answer(call, cancel)
        least = logging.getLevelNamesMapping()[level.upper()]
        warnings = "".join(logs.line(record) for record in records if record.levelno >= least)
        return fields.as_answer([*answer, (AnswerTag.WARNINGS, text.encode(warnings))])

    def _command_handler(self) -> "CommandHandler":
        from kcache.clients.commands.handler import CommandHandler

        with self._lock:
            self._commands = self._commands or CommandHandler(Components(settings.load()))
            return self._commands

    def _state_of(self, pid: int, instance: bytes) -> _CallerState:
        """Return the state for a calling process, and create it at the process's first call.

        A new `instance` means that `pid` was reused or has exec'd, so the state is created again.
        """
        from kcache.clients.native.handler import CallHandler, Producers

        with self._lock:
            if self._producers is None:
                self._producers = Producers()
            if not (state := self._callers.get(pid)) or state.instance != instance:
                if context := current.get():
                    current.set(context._replace(command=_command_of(pid)))
                components = Components(settings.load(), on_behalf_of=pid)
                handler = CallHandler(pid, components, self._producers)
                state = self._callers[pid] = _CallerState(instance, handler)
            return state

    def clean_up(self, idle_seconds: float) -> None:
        """Send heartbeats, cancel calls that nobody waits for, and forget processes that ended."""
        with self._checking:
            for peer, cancel in list(self._open_calls.items()):
                try:
                    peer.check()
                except Cancelled:
                    cancel.set()
        if self._commands:
            self._commands.free_locks()
        for pid in [pid for pid in list(self._callers) if not processes.is_running(pid)]:
            if state := self._callers.pop(pid, None):
                state.handler.components.stores.usage_log.abandon()

    def is_busy(self) -> bool:
        return bool(self._commands and self._commands.is_busy)

    def close(self) -> None:
        """Save no statistics, since nothing may write after `kcache run` returns."""
        if self._commands:
            self._commands.components.leave()


@lru_cache(8)  # a process mostly sends the same environments with each call
def _variables(environment: bytes) -> dict[str, str]:
    pairs = (each.partition("=") for each in reversed(os.fsdecode(environment).split("\0")))
    return {name: value for name, _, value in pairs}  # of duplicates the first wins, as in getenv


def _command_of(pid: int) -> list[str]:
    """Return a process's command line, or [] if it can't be read.

    The store uses it to remember which kernels that program requests.
    """
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as command:
        return os.fsdecode(command.read()).split("\0")
    return []
