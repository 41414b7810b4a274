"""`kcache run`'s end of the log that its processes write to. ipc/run_state.py has theirs."""

import os
import socket
import threading
from collections.abc import Iterable

from kcache.ipc import run_state
from kcache.ipc.run_state import EVENTS_START, Event
from kcache.run import environment
from kcache.util import filesystem

_LONGEST_MESSAGE = 1 << 20


class RunLog:
    """A file in memory, so that a kill leaves nothing behind. `address` is the value for FLAGS.

    Processes open it through /proc. Those that can't, as after a change of user or in another PID
    namespace, send their messages to a socket instead.
    """

    def __init__(self) -> None:
        if started := environment.STARTED:
            self._name, self._fd = started.log_name, started.log_fd
            self._socket = socket.socket(fileno=started.socket_fd)
        else:
            self._name = f"kcache-{os.urandom(24).hex()}"
            self._fd = filesystem.memory_file(self._name)
            os.ftruncate(self._fd, EVENTS_START)
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self._socket.bind(run_state.socket_address(self._name))
        self.address = f"/proc/{os.getpid()}/fd/{self._fd} {self._name}"
        self._sent: list[bytes] = []
        self._own_events: list[Event] = []
        self._listener = threading.Thread(target=self._listen, daemon=True)

    def listen(self) -> None:
        """Take the socket's messages, on a thread, until `close`."""
        self._listener.start()

    def give_up_hearing(self) -> None:
        """Note that a compile may go unseen. With no listener, refuse senders, who would block."""
        self._sent.append(bytes([run_state.LOST_A_CALL]))
        if not self._listener.is_alive():
            self._socket.close()

    def _listen(self) -> None:
        name = self._name.encode()
        while (message := self._socket.recv(_LONGEST_MESSAGE)) != name:
            if message.startswith(name):
                self._sent.append(message.removeprefix(name))

    def close(self, own_events: Iterable[Event]) -> None:
        """Take the messages that are on their way, refuse later ones, and add `own_events`."""
        self._own_events = list(own_events)
        if self._listener.is_alive():
            self._socket.sendto(self._name.encode(), self._socket.getsockname())
            self._listener.join()
        self._socket.close()

    def has(self, flag: int) -> bool:
        return os.pread(self._fd, 1, flag) == b"\1" or bytes([flag]) in self._sent

    def events(self) -> list[Event]:
        written = os.pread(self._fd, os.fstat(self._fd).st_size, EVENTS_START)
        found = (event for data in (written, *self._sent) for event in run_state.parsed(data))
        return [*found, *self._own_events]

    def forward_to_parent(self) -> None:
        """Copy the log to the outer `kcache run`, if this one runs under another."""
        for flag in filter(self.has, range(EVENTS_START)):
            run_state.set_flag(flag)
        for event in self.events():
            run_state.add_event(**event)
