"""Compile what programs will soon ask for, on the cores that they leave idle."""

import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

from kcache.engine import comparison, schedule
from kcache.engine.stores import Stores
from kcache.model import targets
from kcache.model.request import Job
from kcache.service.orders import Goal, Order, Priority
from kcache.service.pool import Check
from kcache.service.server import TICK_SECONDS
from kcache.service.slots import Slots
from kcache.store import guesses
from kcache.support import processes
from kcache.support.errors import Cancelled, Starved
from kcache.tools import tool
from kcache.tools.tool import Precompile

_MOST_SURPRISES = 3  # misses in a row that were not foreseen, after which a list is put aside
_MISSES_OF_A_COLD_START = 3
_SLOTS_FOR_OPENINGS = 4
_FETCHES_AT_ONCE = 16


class Guesser(Protocol):
    """How the service builds a guess."""

    def fetch(self, job: Job, order: Order, check: Check) -> object: ...

    def guess(self, job: Job, order: Order, check: Check) -> bool:
        """Returns whether there is any point in more."""


class _Guess(NamedTuple):
    """One compile that nobody has asked for."""

    job: Job
    order: Order
    group: str = ""  # whose precompiled header it would wait for
    is_sure: bool = False  # it does not rest on a list that may prove wrong


class LookAhead:
    """For the programs that use one store. It is done with once the last of them has ended."""

    def __init__(self, stores: Stores, slots: Slots, guesser: Guesser, pid: int) -> None:
        self._stores = stores
        self._slots = slots
        self._guesser = guesser
        self._changed = threading.Condition()
        self._thinker = ThreadPoolExecutor(1)  # so that no real request waits for the thinking
        self._programs = {pid}
        self._cwd = ""  # of the last program to be heard from
        self._is_over = False
        self._waiting: list[_Guess] = []
        self._threads = 0
        self._has_header: dict[str, bool] = {}  # by group: false while its first guess is at work
        self._foreseen: set[str] = set()  # requests
        self._unused: set[str] = set()  # those of them that were built, until they are asked for
        self._done: set[object] = set()  # what is thought of only once
        self._misses = self._surprises = 0
        self._pause, self._resume_at = 1.0, -math.inf

    @property
    def is_over(self) -> bool:
        self._is_over = self._is_over or not any(map(processes.is_running, list(self._programs)))
        return self._is_over

    @property
    def is_busy(self) -> bool:
        return self._threads > 0

    def enter(self, pid: int) -> bool:
        """False if it is over, and the program needs another."""
        if pid not in self._programs and not self.is_over:
            self._programs.add(pid)
        return pid in self._programs

    def leave(self, pid: int) -> None:
        self._programs.discard(pid)

    def close(self) -> None:
        """Returns once the guesses have let go of their locks."""
        with self._changed:
            self._is_over = True
            self._changed.wait_for(lambda: not self._threads, 10 * TICK_SECONDS)
        self._thinker.shutdown(wait=False, cancel_futures=True)

    def expect(self, order: Order, target: str) -> None:
        """A program is about to start."""
        self._think(partial(self._read_recordings, order, target))

    def notice(self, job: Job, order: Order) -> None:
        """A program has missed."""
        self._think(partial(self._after_miss, job, order))

    def _think(self, thought: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # at a process limit, or once it is closed
            self._cwd = comparison.readers_cwd.get("")
            self._thinker.submit(thought).add_done_callback(_show_any_fault)

    def _read_recordings(self, order: Order, target: str) -> None:
        from kcache.engine import foresight

        assert order.outlook
        if self._is_first((order.outlook.recordings or self._cwd, targets.number(target))):
            self._add(foresight.recorded(order.outlook, self._cwd, target), order)

    def _after_miss(self, job: Job, order: Order) -> None:
        from kcache.engine import foresight  # on this thread, where no request waits for it

        assert order.outlook
        if not self._is_first(job.request.digest):  # another rank has missed it too
            return
        self._misses += 1
        self._add(foresight.sequels(job), order, is_sure=True)
        self._read_recordings(order, job.request.arch)
        if job.request.digest not in self._foreseen:
            if self._is_first("ledgers"):
                self._stores.ledger.flush(even_if_idle=True)  # a killed program has left its own
            self._add(foresight.remembered(self._stores, job, order.outlook.program), order)
        used = {r for r in list(self._unused) if not guesses.is_waiting(self._stores.own, r)}
        self._unused -= used
        is_foreseen = job.request.digest in self._foreseen
        self._surprises = 0 if is_foreseen else 1 if used else self._surprises + 1
        if not is_foreseen and self._is_cold_start(job, order):
            trial = order._replace(goal=Goal.TRIAL, priority=Priority.GUESS)
            trial = trial._replace(precompile=Precompile.SHARED)
            jobs = foresight.openings(job, order.outlook.modules)
            self._queue([_Guess(each, trial, is_sure=True) for each in jobs])
        self._queue([])

    def _is_first(self, subject: object) -> bool:
        is_first = subject not in self._done
        self._done.add(subject)
        return is_first

    def _is_cold_start(self, job: Job, order: Order) -> bool:
        """True once, for a program that seems to have all its kernels still to compile."""
        is_cold = self._misses >= _MISSES_OF_A_COLD_START
        is_cold = is_cold or not os.path.isdir(f"{self._stores.own.base}/entries")
        is_ordinary = job.is_generated and not job.request.defines and not job.request.paths
        has_room = order.precompile is None and self._slots.count >= _SLOTS_FOR_OPENINGS
        return is_cold and is_ordinary and has_room and self._is_first("openings")

    def _add(self, jobs: Iterable[Job], order: Order, is_sure: bool = False) -> None:
        new = {job.request.digest: job for job in jobs if job.request.digest not in self._foreseen}
        self._foreseen.update(new)
        missing = [job for job in new.values() if self._is_missing(job)]
        if missing and order.remote:
            with ThreadPoolExecutor(_FETCHES_AT_ONCE) as threads:
                threads.map(partial(self._fetch, order), missing)
            missing = list(filter(self._is_missing, missing))
        may_precompile = order.precompile is None
        costs = [tool.of(job).cost(job) for job in missing]
        costs = [cost._replace(group=cost.group * may_precompile) for cost in costs]
        order = order._replace(priority=Priority.GUESS, stores_refusal=False, remote="")
        planned = []
        for number, way in schedule.ahead(costs, max(1, self._slots.count - 1)):
            way = Precompile.SHARED if is_sure and way else way  # its forerunner makes the header
            group = costs[number].group * (way is Precompile.SHARED)
            planned.append(_Guess(missing[number], order._replace(precompile=way), group, is_sure))
        self._queue(planned)

    def _fetch(self, order: Order, job: Job) -> None:
        self._check()
        self._guesser.fetch(job, order, self._check)

    def _is_missing(self, job: Job) -> bool:
        return job.request.digest not in self._done and not self._stores.find(job)

    def _queue(self, planned: list[_Guess]) -> None:
        with self._changed, suppress(RuntimeError):  # at a process limit, fewer threads must do
            self._waiting = sorted(self._waiting + planned, key=lambda guess: not guess.is_sure)
            wanted = min(self._slots.count, self._threads + len(self._in_play()))
            while self._threads < wanted and self._slots.count > 1:
                threading.Thread(target=self._work, daemon=True).start()
                self._threads += 1

    def _in_play(self) -> list[_Guess]:
        if self._surprises < _MOST_SURPRISES:
            return self._waiting
        return [guess for guess in self._waiting if guess.is_sure]

    def _work(self) -> None:
        while True:
            with self._changed:
                if self._is_over or not self._in_play():
                    self._threads -= 1
                    return self._changed.notify_all()
            with suppress(Cancelled), self._slots.lend(self._check) as is_recalled:
                if guess := self._next():
                    self._build(guess, is_recalled)
                    continue
            with self._changed:
                self._changed.wait(TICK_SECONDS)

    def _next(self) -> _Guess | None:
        """Not one that would only hold a core while it waits for its header."""
        with self._changed:
            for guess in self._in_play() if time.monotonic() > self._resume_at else ():
                if self._has_header.get(guess.group, True):
                    self._waiting.remove(guess)
                    self._has_header.setdefault(guess.group, not guess.group)
                    return guess
        return None

    def _build(self, guess: _Guess, is_recalled: Callable[[], bool]) -> None:
        def check() -> None:
            self._check()
            if is_recalled():
                raise Cancelled

        is_to_repeat = False
        comparison.readers_cwd.set(self._cwd)
        try:
            self._is_over |= not self._guesser.guess(guess.job, guess.order, check)
            if guesses.is_waiting(self._stores.own, guess.job.request.digest):
                self._unused.add(guess.job.request.digest)
        except Cancelled as reason:
            is_to_repeat = True
            if isinstance(reason, Starved):  # no core is idle after all
                self._resume_at, self._pause = time.monotonic() + self._pause, 2 * self._pause
        except Exception:
            pass  # the program will meet that itself, if it asks
        with self._changed:
            self._has_header[guess.group] = True
            self._waiting[:0] = [guess] * is_to_repeat
            self._changed.notify_all()

    def _check(self) -> None:
        if self.is_over:
            raise Cancelled


def _show_any_fault(thought: Future[None]) -> None:
    """A fault costs only guesses. With KCACHE_LOG=debug, the service's stderr is the program's."""
    if not thought.cancelled() and (fault := thought.exception()):
        traceback.print_exception(fault)
