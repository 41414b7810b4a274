"""The socket loop and lifetime of the service and the proxy. A `Handler` does their work."""

import logging
import os
import queue
import select
import threading
import time
from _socket import SHUT_RDWR, socket
from contextlib import suppress
from contextvars import ContextVar
from typing import Protocol

from kcache.ipc import protocol, run_state
from kcache.ipc.connection import SILENCE_SECONDS
from kcache.ipc.messages import MessageType
from kcache.ipc.protocol import Head
from kcache.util import processes
from kcache.util.errors import Cancelled
from kcache.util.logs import log

IDLE_SECONDS = 45  # a worker or a server ends after this long without work
TICK_SECONDS = 0.05  # the polling interval: how often a wait checks for cancellation

_IDLE_SECONDS_IF_ADOPTED = 2
_CANCEL_SECONDS = 6 * TICK_SECONDS


class Peer:
    """The process that sent a message, and the socket on which it awaits the reply."""

    def __init__(self, channel: socket, pid: int, cpus: list[int]) -> None:
        self.cpus = cpus  # the CPUs that it may run on
        self._channel = channel
        self.pid = pid
        self._sending = threading.Lock()
        self._last_heartbeat = time.monotonic()

    def check(self) -> None:
        """Raise Cancelled if the peer has hung up or ended, and send a heartbeat if one is due.

        Everything that waits on a peer's behalf calls this regularly.
        """
        if is_readable(self._channel, 0) or not processes.is_running(self.pid):
            raise Cancelled
        if time.monotonic() - self._last_heartbeat > protocol.HEARTBEAT_SECONDS:
            self._last_heartbeat = time.monotonic()
            self.send({"busy": True})

    def send(self, head: Head) -> None:
        with self._sending, suppress(OSError):
            protocol.send(self._channel, head)


class Handler(Protocol):
    """The work that a server does."""

    def handle(
        self, message_type: MessageType, head: Head, payload: bytes, peer: Peer
    ) -> tuple[Head, bytes]:
        """Return the reply's head and payload. An exception is sent back as the reply instead.

        Runs on several threads at once, one for each message.
        """

    def clean_up(self, idle_seconds: float) -> None:
        """Do periodic upkeep, such as stopping workers that have been idle for `idle_seconds`.

        Runs each second, on its own thread.
        """

    def is_busy(self) -> bool:
        """Return whether background work is going on, so that the server is not idle."""

    def close(self) -> None: ...


class _ToPeer(logging.Handler):
    """Sends each log record to the process that the thread is working for."""

    current: ContextVar[Peer] = ContextVar("caller")

    def emit(self, record: logging.LogRecord) -> None:
        if peer := self.current.get(None):
            peer.send({"log": record.getMessage(), "level": record.levelno})


class Server:
    """Passes messages to a `Handler`, from processes of the same user only.

    It ends once all of its clients have ended or left, or after `idle_seconds` without work.
    `first_client` is the process id and token of the client that started it.
    """

    def __init__(
        self,
        listener: socket,
        handler: Handler,
        first_client: tuple[int, str],
        idle_seconds: float = IDLE_SECONDS,
    ) -> None:
        self._idle_seconds = idle_seconds
        self._listener = listener
        self._handler = handler
        self._lock = threading.Condition()
        self._clients = {first_client}  # each a process id and a token
        self._open = 0  # messages that are being answered
        self._threads = 0
        self._accepted: queue.SimpleQueue[socket] = queue.SimpleQueue()
        self._last_work = time.monotonic()
        log.addHandler(_ToPeer())
        log.setLevel(logging.INFO)

    def serve(self) -> None:
        threading.Thread(target=self._clean_up, daemon=True).start()
        while True:
            is_asked = is_readable(self._listener, TICK_SECONDS)
            with self._lock:
                is_idle = self._is_idle()
                if is_asked:
                    self._accept()
                elif not self._open and (is_idle or not self._has_clients()):
                    return self._stop()

    def _is_idle(self) -> bool:
        """Return whether it has had no work for long. That is less if a client has adopted it.

        Such a client, as PID 1 or a subreaper, may be waiting for all of its children.
        `kcache run` never does.
        """
        parent = os.getppid()
        is_adopted = any(pid == parent for pid, _ in self._clients) and not run_state.is_run(parent)
        if self._handler.is_busy():
            self._last_work = time.monotonic()
        limit = _IDLE_SECONDS_IF_ADOPTED if is_adopted else self._idle_seconds
        return time.monotonic() - self._last_work > limit

    def _clean_up(self) -> None:
        while True:
            time.sleep(1)
            with suppress(Exception):  # there is no peer to report to, and the next round retries
                self._handler.clean_up(IDLE_SECONDS)

    def _has_clients(self) -> bool:
        while self._clients:
            client = min(self._clients)
            if processes.is_running(client[0]):
                return True
            self._clients.remove(client)
        return False

    def _accept(self) -> None:
        with suppress(OSError):
            channel = socket(fileno=self._listener._accept()[0])  # type: ignore[attr-defined]
            if not processes.is_own_user(channel):
                channel.close()
                return
            try:
                if self._open == self._threads:  # threads are kept, since starting one is slow
                    threading.Thread(target=self._answer_all, daemon=True).start()
                    self._threads += 1
            except RuntimeError:  # at a process limit; the client tries again, then does without
                channel.close()
                return
            self._open += 1
            self._accepted.put(channel)

    def _answer_all(self) -> None:
        while True:
            self._answer(self._accepted.get())

    def _answer(self, channel: socket) -> None:
        try:
            channel.settimeout(SILENCE_SECONDS)
            try:
                reply = self._reply(channel)
            except Exception as error:
                reply = protocol.encode_error(error), b""
            with suppress(OSError):
                protocol.send(channel, *reply)
        finally:
            channel.close()
            with self._lock:
                self._open -= 1
                self._last_work = time.monotonic()
                self._lock.notify_all()

    def _reply(self, channel: socket) -> tuple[Head, bytes]:
        head, payload = protocol.receive(channel)
        message_type, client = MessageType(head["type"]), (int(head["pid"]), str(head["token"]))
        _ToPeer.current.set(peer := Peer(channel, client[0], head.get("cpus", [])))
        with self._lock:
            self._clients.add(client)
        reply = self._handler.handle(message_type, head, payload, peer)
        if message_type is MessageType.LEAVE:
            self._leave(client, peer)
        return reply

    def _leave(self, client: tuple[int, str], peer: Peer) -> None:
        """Forget a client. If it was the last and no other message is open, reply and exit."""
        with self._lock:
            self._clients.discard(client)
            # Work that the client has just cancelled takes a moment to end.
            self._lock.wait_for(lambda: self._open == 1 or self._has_clients(), _CANCEL_SECONDS)
            if self._open == 1 and not self._has_clients():
                self._stop()
                peer.send({})
                os._exit(0)

    def _stop(self) -> None:
        self._listener.shutdown(SHUT_RDWR)
        self._listener.close()  # first, so that a newcomer can start another service at once
        self._handler.close()


def is_readable(channel: socket, seconds: float) -> bool:
    """Wait up to `seconds`, and return whether the socket has data or has been closed."""
    waiter = select.poll()
    waiter.register(channel, select.POLLIN)
    return bool(waiter.poll(seconds * 1000))
