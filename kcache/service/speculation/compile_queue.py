"""Run speculative compiles in idle slots, for as long as their programs are running."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import NamedTuple, Protocol

from kcache.ipc.messages import CompileOptions
from kcache.ipc.server import TICK_SECONDS
from kcache.model.request import Job
from kcache.service.pool import Check
from kcache.service.slots import Slots
from kcache.util import processes
from kcache.util.errors import Cancelled, Starved

_LONGEST_PAUSE_SECONDS = 16


class Speculator(Protocol):
    """The part of the service that fetches or builds a predicted job."""

    def fetch(self, job: Job, options: CompileOptions, check: Check) -> object: ...

    def speculate(self, job: Job, options: CompileOptions, check: Check) -> bool:
        """Build the job. Return False if its entry could not be stored, which ends the queue."""


class SpeculativeCompile(NamedTuple):
    """One compile that nobody has asked for."""

    job: Job
    options: CompileOptions
    group: str = ""  # the `Cost.group` whose PCH it builds or waits for, if any
    is_certain: bool = False  # goes first, and is built even while predictions keep failing


class CompileQueue:
    """The speculative compiles for the programs that use one store.

    It ends for good when the last program ends or leaves, or when an entry can't be stored.
    """

    def __init__(self, slots: Slots, speculator: Speculator, pid: int) -> None:
        self.slots = slots
        self.speculator = speculator
        self.pending: set[str] = set()  # digests of the requests that are queued or being built
        self._changed = threading.Condition()
        self._programs = {pid}
        self._is_over = False
        self._waiting: list[SpeculativeCompile] = []
        self._trusts_predictions = True
        self._threads = 0
        self._making: set[str] = set()  # the groups whose first compile is building their PCH
        self._made: set[str] = set()
        self._pause, self._resume_at = 1.0, -math.inf

    @property
    def is_busy(self) -> bool:
        return self._threads > 0

    def enter(self, pid: int) -> bool:
        """Add a program. Return False if it is new and the queue has ended, so it needs another."""
        with suppress(Cancelled):
            if pid not in self._programs:
                self.check()
                self._programs.add(pid)
        return pid in self._programs

    def leave(self, pid: int) -> None:
        self._programs.discard(pid)

    def check(self) -> None:
        """End the queue if none of its programs is running, and raise Cancelled if it has ended."""
        if self._is_over or not any(map(processes.is_running, list(self._programs))):
            self._is_over = True
            raise Cancelled

    def close(self) -> None:
        """End the queue, and wait briefly for the running compiles to release their locks."""
        with self._changed:
            self._is_over = True
            self._changed.wait_for(lambda: not self._threads, 10 * TICK_SECONDS)

    def add(self, items: Sequence[SpeculativeCompile]) -> None:
        with self._changed:
            self.pending.update(item.job.request.digest for item in items)
            self._waiting = sorted([*self._waiting, *items], key=lambda item: not item.is_certain)
            self._start_threads()

    def trust_predictions(self, trusts: bool) -> None:
        """Resume predicted compiles if `trusts`, or else start no more. `is_certain` ones go on."""
        with self._changed:
            self._trusts_predictions = trusts
            self._start_threads()

    def _eligible(self) -> list[SpeculativeCompile]:
        if self._trusts_predictions:
            return self._waiting
        return [item for item in self._waiting if item.is_certain]

    def _start_threads(self) -> None:
        wanted = min(self.slots.count, self._threads + len(self._eligible()))
        with suppress(RuntimeError):  # at a process limit, make do with fewer threads
            while self._threads < wanted and self.slots.count > 1:
                threading.Thread(target=copy_context().run, args=[self._work], daemon=True).start()
                self._threads += 1

    def _work(self) -> None:
        while True:
            with self._changed:
                if self._is_over or not self._eligible():
                    self._threads -= 1
                    return self._changed.notify_all()
            with suppress(Cancelled), self.slots.lend(self.check) as is_recalled:
                if item := self._next():
                    self._build(item, is_recalled)
                    continue
                self.check()
            with self._changed:
                self._changed.wait(TICK_SECONDS)

    def _next(self) -> SpeculativeCompile | None:
        """Take the next compile that may start, or return None if none may now.

        Skip any whose PCH is being built, since it would hold a core just to wait.
        """
        with self._changed:
            for item in self._eligible() if time.monotonic() > self._resume_at else ():
                if item.group not in self._making:
                    self._waiting.remove(item)
                    if item.group and item.group not in self._made:
                        self._making.add(item.group)
                    return item
        return None

    def _build(self, item: SpeculativeCompile, is_recalled: Callable[[], bool]) -> None:
        def check() -> None:
            self.check()
            if is_recalled():
                raise Cancelled

        cancelled = None
        try:
            if not self.speculator.speculate(item.job, item.options, check):
                self._is_over = True
        except Cancelled as reason:
            cancelled = reason
        except Exception:
            pass  # the program will get this error itself, if it requests the kernel
        with self._changed:
            self._making.discard(item.group)
            if cancelled:
                self._waiting.insert(0, item)
            else:
                self._made.add(item.group)
                self.pending.discard(item.job.request.digest)
            if isinstance(cancelled, Starved) and (now := time.monotonic()) > self._resume_at:
                self._resume_at = now + self._pause  # no core is idle after all, so back off
                self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            self._changed.notify_all()
