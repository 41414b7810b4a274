"""Limit how many compiles run at once, and decide which one goes next."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kcache.ipc.messages import Priority
from kcache.ipc.server import TICK_SECONDS


class Slots:
    """Lets `count` compiles run at once: by priority, and then in order of arrival.

    Speculative compiles only borrow idle slots, so they never make another compile wait for one.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._taken = 0
        self._waiting: set[tuple[Priority, int]] = set()
        self._lent: list[int] = []  # the oldest loan first
        self._awaiting = 0
        self._numbers = itertools.count()
        self._changed = threading.Condition()

    @contextmanager
    def take(
        self, priority: Priority, check: Callable[[], None], at_least: int = 0
    ) -> Iterator[None]:
        """Wait for a slot, and hold it for the duration of the block.

        `check` is called while waiting, and may raise to cancel. If `at_least` exceeds `count`,
        this call uses it as the limit instead.
        """
        with self._changed:
            self._waiting.add(ticket := (priority, next(self._numbers)))
        try:
            while not self._try(ticket, max(self.count, at_least)):
                check()
        finally:
            with self._changed:
                self._waiting.remove(ticket)
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._taken -= 1
                self._changed.notify_all()

    def _try(self, ticket: tuple[Priority, int], count: int) -> bool:
        with self._changed:
            is_ours = self._changed.wait_for(
                lambda: self._taken < count and ticket == min(self._waiting), TICK_SECONDS
            )
            if is_ours:
                self._taken += 1
            return is_ours

    @property
    def is_in_demand(self) -> bool:
        """Whether a speculative compile is awaited, or a regular one runs and may need its PCH."""
        return bool(self._taken or self._awaiting)

    @contextmanager
    def lend(self, check: Callable[[], None]) -> Iterator[Callable[[], bool]]:
        """Wait for an idle slot, and lend it to a speculative compile until the block ends.

        Yield a function that returns True while regular compiles need the slot. The borrower must
        poll it and stop. `check` is called while waiting, and may raise to cancel.
        """
        with self._changed:
            while not self._changed.wait_for(self._has_one_idle, TICK_SECONDS):
                check()
            self._lent.append(loan := next(self._numbers))
        try:
            yield lambda: loan not in self._lent[: max(0, self.count - self._taken)]
        finally:
            with self._changed:
                self._lent.remove(loan)
                self._changed.notify_all()

    def _has_one_idle(self) -> bool:
        """Return whether a slot can be lent.

        One is kept free for the program's own CPU work, unless the program is waiting for a
        compile.
        """
        reserved = 0 if self._awaiting else 1
        return len(self._lent) + max(self._taken, reserved) < self.count

    @contextmanager
    def awaiting_speculation(self) -> Iterator[None]:
        """Mark a program as waiting for a speculative compile, so that its core can be lent too."""
        with self._changed:
            self._awaiting += 1
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._awaiting -= 1


class Memory:
    """Lets the compiles that are known to be large run together only while they fit."""

    def __init__(self, free_bytes: Callable[[], float]) -> None:
        self._free_bytes = free_bytes
        self._limit, self._taken = 0.0, 0
        self._changed = threading.Condition()

    @contextmanager
    def take(self, size: int, check: Callable[[], None]) -> Iterator[None]:
        """Wait until `size` more bytes fit, or no other has any. `check` may raise to cancel."""
        while size and not self._try(size):
            check()
        try:
            yield
        finally:
            with self._changed:
                self._taken -= size
                self._changed.notify_all()

    def _try(self, size: int) -> bool:
        with self._changed:
            if not self._taken:  # measured only now, since a running compile has yet to grow
                self._limit = self._free_bytes()
            elif self._taken + size > self._limit:
                self._changed.wait(TICK_SECONDS)
                return False
            self._taken += size
            return True
