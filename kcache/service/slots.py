"""Who may compile next."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kcache.service.orders import Priority
from kcache.service.server import TICK_SECONDS


class Slots:
    """Lets so many compile at once: by priority, and then in order of arrival."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._taken = 0
        self._waiting: set[tuple[Priority, int]] = set()
        self._numbers = itertools.count()
        self._changed = threading.Condition()

    @contextmanager
    def take(
        self, priority: Priority, check: Callable[[], None], at_least: int = 0
    ) -> Iterator[None]:
        """`check` is called while waiting, and may raise. `at_least` raises the count."""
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
            self._taken += is_ours
            return is_ours
