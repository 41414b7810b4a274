"""A client process's connection to the compile service.

The connection keeps nothing open and runs no thread: each message has its own socket. So the
program may fork or close every descriptor, and the service may end at any time and be restarted.
"""

import math
import os
import posix
import struct
import time
from _socket import AF_UNIX, SHUT_RDWR, SO_RCVTIMEO, SO_SNDTIMEO, SOCK_STREAM, SOL_SOCKET, socket
from contextlib import suppress

from kcache.ipc import address, protocol, spawn
from kcache.ipc.messages import MessageType
from kcache.ipc.protocol import Head
from kcache.util import caller, processes
from kcache.util.errors import Cancelled, InternalError, KcacheError
from kcache.util.logs import log

SILENCE_SECONDS = 30  # a service that sends no heartbeat for this long counts as stuck

_PAUSES = (0, 0, 0.05, 0.2)  # in seconds, before each try
# After all tries have failed, fail at once for this long, so that kernels don't each wait in turn.
_FAIL_FAST_SECONDS = 5


class StuckError(InternalError):
    """The service sent no reply or heartbeat in time.

    The message is not retried. The connection abandons that service, and starts a new one for the
    next message.
    """


class Cancel:
    """A handle to cancel messages from another thread.

    `set` shuts their sockets, so the service stops work on them and `ask` raises Cancelled, as does
    any later `ask` with this handle.
    """

    def __init__(self) -> None:
        self.is_set = False
        self.sockets: set[socket] = set()

    def set(self) -> None:
        self.is_set = True
        for channel in list(self.sockets):
            with suppress(OSError):
                channel.shutdown(SHUT_RDWR)


class Connection:
    """Sends messages to the service, and starts it if there is none."""

    def __init__(self, launcher: str, store: str, pid: int = 0) -> None:
        """Processes share a service only if `launcher` (their job's id) and `store` are equal.

        The service counts process `pid` as its client, or this process if that is 0.
        """
        self._pid = pid
        self._launcher = launcher
        self._store = store
        self._token = os.urandom(8).hex()  # a process may have several caches
        self._address = ""  # of the service that was last used
        self._is_provisional = False  # see `tell_early`
        self._last_failure = (-math.inf, "")  # when, and why

    def ask(
        self,
        message_type: MessageType,
        head: Head,
        cancel: Cancel | None = None,
        patience: float = 0,
    ) -> tuple[Head, bytes]:
        """Send a message, and return the reply's head and payload, or raise the error in it.

        Raise InternalError if the service can't be reached in a few tries, and StuckError if it is
        silent for SILENCE_SECONDS plus `patience` seconds.
        """
        cancel, silence = cancel or Cancel(), SILENCE_SECONDS + patience
        failed_at, problem = self._last_failure
        for pause in _PAUSES if time.monotonic() - failed_at > _FAIL_FAST_SECONDS else ():
            if pause:
                time.sleep(pause)
            try:
                reply = self._exchange(self._reach(), message_type, head, cancel, silence)
            except BlockingIOError:
                self._set_launcher(os.urandom(8).hex())  # the next message gets a new service
                raise StuckError("the compile service stopped answering") from None
            except OSError as error:
                if cancel.is_set:
                    raise Cancelled from None
                failed_at, problem = time.monotonic(), error.strerror or str(error)
            else:
                protocol.raise_if_error(reply[0])
                return reply
        self._last_failure = failed_at, problem
        raise InternalError(f"can't reach the compile service: {problem}")

    def tell(self, message_type: MessageType, head: Head) -> None:
        """Send a message and wait for no reply. If that fails, the message is silently dropped."""
        with suppress(OSError, InternalError):
            channel = self._reach()
            try:
                protocol.send(channel, head | self._sender(message_type))
            finally:
                channel.close()

    def start(self) -> None:
        """Start the service if there is none, so that it loads while this process does."""
        with suppress(OSError, KcacheError):
            self._reach().close()

    def tell_early(self, message_type: MessageType, head: Head) -> None:
        """Like `tell`, for a program that is still starting, and may yet change its rights.

        The next message therefore chooses the service again, and leaves this one if that differs.
        """
        self.tell(message_type, head)
        self._is_provisional = True

    def leave(self) -> None:
        """Tell the service, if one was used, that this client is done.

        If the service has no other client and no message to answer, its workers have ended when
        this returns.
        """
        if self._address:
            with suppress(OSError):
                self._exchange(self._connect(self._address), MessageType.LEAVE, {}, Cancel(), 10)

    def _sender(self, message_type: MessageType) -> Head:
        head: Head = {"type": message_type, "pid": self._pid or os.getpid(), "token": self._token}
        with suppress(OSError):
            head["cpus"] = sorted(os.sched_getaffinity(self._pid))
            head["cwd"] = caller.cwd()
        return head

    def _exchange(
        self, channel: socket, message_type: MessageType, head: Head, cancel: Cancel, silence: float
    ) -> tuple[Head, bytes]:
        """Send a message and return the reply. Log any relayed log records, and skip heartbeats."""
        cancel.sockets.add(channel)
        try:
            if cancel.is_set:
                raise Cancelled
            _set_timeouts(channel, silence)
            protocol.send(channel, head | self._sender(message_type))
            while True:
                reply, payload = protocol.receive(channel)
                if "log" in reply:
                    log.log(reply["level"], "%s", reply["log"])
                elif "busy" not in reply:
                    return reply, payload
        finally:
            cancel.sockets.discard(channel)
            with suppress(OSError):
                channel.shutdown(SHUT_RDWR)  # a close alone would leave a fork's copy open
            channel.close()

    def _reach(self) -> socket:
        """Connect to the service, and start it first if nothing is listening."""
        if self._is_provisional:
            self._is_provisional = False
            if self._address != address.of(launcher := self._launcher, self._store):
                self.leave()  # which drops the launcher if that service is now another user's
                self._set_launcher(launcher)
        with suppress(ConnectionRefusedError):
            return self._connect(self._address or self._set_launcher(self._launcher))
        self._set_launcher(self._launcher)  # the facts behind the address may have changed
        first_client = f"{self._pid or os.getpid()} {self._token}"
        try:
            with processes.not_adopting():
                pid = spawn.start(spawn.Role.SERVICE, first_client, self._address)
                with suppress(ChildProcessError):  # the program has reaped it, or ignores SIGCHLD
                    posix.waitpid(pid, 0)
        except OSError as error:
            raise InternalError(f"can't start the compile service: {error.strerror}") from None
        return self._connect(self._address)

    def _set_launcher(self, launcher: str) -> str:
        """Switch to the service address for `launcher`, and return that address."""
        self._launcher, self._address = launcher, address.of(launcher, self._store)
        return self._address

    def _connect(self, name: str) -> socket:
        # From `_socket`, which gevent leaves alone: a compile blocks, as it does without kcache.
        channel = socket(AF_UNIX, SOCK_STREAM)
        try:
            channel.settimeout(None)  # override any default that the program has set
            _set_timeouts(channel, SILENCE_SECONDS)
            channel.connect(f"\0{name}")
            if not processes.is_own_user(channel):
                self._set_launcher(os.urandom(8).hex())
                raise PermissionError("its socket is another user's")
        except BaseException:
            channel.close()
            raise
        return channel


def _set_timeouts(channel: socket, seconds: float) -> None:
    """Set the socket's timeouts. A send or receive that times out raises BlockingIOError."""
    for option in (SO_RCVTIMEO, SO_SNDTIMEO):
        channel.setsockopt(SOL_SOCKET, option, struct.pack("ll", int(seconds), 0))
