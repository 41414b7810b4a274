"""Build guesses in the slots that are idle, for as long as their programs run."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import NamedTuple, Protocol

from kcache.ipc.messages import Order
from kcache.ipc.server import TICK_SECONDS
from kcache.model.request import Job
from kcache.service.pool import Check
from kcache.service.slots import Slots
from kcache.util import processes
from kcache.util.errors import Cancelled, Starved

_LONGEST_PAUSE_SECONDS = 16


class Guesser(Protocol):
    """How the service comes by a guess."""

    def fetch(self, job: Job, order: Order, check: Check) -> object: ...

    def guess(self, job: Job, order: Order, check: Check) -> bool:
        """Returns whether there is any point in more."""


class Guess(NamedTuple):
    """One compile that nobody has asked for."""

    job: Job
    order: Order
    group: str = ""  # whose precompiled header it would wait for
    is_sure: bool = False  # it does not rest on a list that may prove wrong


class GuessQueue:
    """It is over once the last of its programs has ended."""

    def __init__(self, slots: Slots, guesser: Guesser, pid: int) -> None:
        self.slots = slots
        self.guesser = guesser
        self.pending: set[str] = set()  # the requests that wait, or are being built
        self._changed = threading.Condition()
        self._programs = {pid}
        self._is_over = False
        self._waiting: list[Guess] = []
        self._trusts_lists = True
        self._threads = 0
        self._making: set[str] = set()  # the groups whose first guess is at work
        self._made: set[str] = set()
        self._pause, self._resume_at = 1.0, -math.inf

    @property
    def is_busy(self) -> bool:
        return self._threads > 0

    def enter(self, pid: int) -> bool:
        """False if it is over, and the program needs another."""
        with suppress(Cancelled):
            if pid not in self._programs:
                self.check()
                self._programs.add(pid)
        return pid in self._programs

    def leave(self, pid: int) -> None:
        self._programs.discard(pid)

    def check(self) -> None:
        if self._is_over or not any(map(processes.is_running, list(self._programs))):
            self._is_over = True
            raise Cancelled

    def close(self) -> None:
        """Returns once the guesses have let go of their locks."""
        with self._changed:
            self._is_over = True
            self._changed.wait_for(lambda: not self._threads, 10 * TICK_SECONDS)

    def add(self, guesses: Sequence[Guess]) -> None:
        with self._changed:
            self.pending.update(guess.job.request.digest for guess in guesses)
            self._waiting = sorted([*self._waiting, *guesses], key=lambda guess: not guess.is_sure)
            self._start_threads()

    def trust_lists(self, trusts: bool) -> None:
        """Without that, only the sure guesses are built, and the others wait."""
        with self._changed:
            self._trusts_lists = trusts
            self._start_threads()

    def _in_play(self) -> list[Guess]:
        return self._waiting if self._trusts_lists else [g for g in self._waiting if g.is_sure]

    def _start_threads(self) -> None:
        wanted = min(self.slots.count, self._threads + len(self._in_play()))
        with suppress(RuntimeError):  # at a process limit, fewer must do
            while self._threads < wanted and self.slots.count > 1:
                threading.Thread(target=copy_context().run, args=[self._work], daemon=True).start()
                self._threads += 1

    def _work(self) -> None:
        while True:
            with self._changed:
                if self._is_over or not self._in_play():
                    self._threads -= 1
                    return self._changed.notify_all()
            with suppress(Cancelled), self.slots.lend(self.check) as is_recalled:
                if guess := self._next():
                    self._build(guess, is_recalled)
                    continue
                self.check()
            with self._changed:
                self._changed.wait(TICK_SECONDS)

    def _next(self) -> Guess | None:
        """Not one that would only hold a core while it waits for its header."""
        with self._changed:
            for guess in self._in_play() if time.monotonic() > self._resume_at else ():
                if guess.group not in self._making:
                    self._waiting.remove(guess)
                    if guess.group and guess.group not in self._made:
                        self._making.add(guess.group)
                    return guess
        return None

    def _build(self, guess: Guess, is_recalled: Callable[[], bool]) -> None:
        def check() -> None:
            self.check()
            if is_recalled():
                raise Cancelled

        called_off = None
        try:
            if not self.guesser.guess(guess.job, guess.order, check):
                self._is_over = True
        except Cancelled as reason:
            called_off = reason
        except Exception:
            pass  # the program will meet that itself, if it asks
        with self._changed:
            self._making.discard(guess.group)
            if called_off:
                self._waiting.insert(0, guess)
            else:
                self._made.add(guess.group)
                self.pending.discard(guess.job.request.digest)
            if isinstance(called_off, Starved) and (now := time.monotonic()) > self._resume_at:
                self._resume_at = now + self._pause  # no core is idle after all
                self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            self._changed.notify_all()
