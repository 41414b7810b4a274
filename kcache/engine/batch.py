"""Many jobs at once: look all of them up, then compile the rest in parallel."""

import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

from kcache.engine import schedule
from kcache.engine.engine import Answer, Miss, Pipeline
from kcache.model.entry import Entry
from kcache.model.request import Job
from kcache.store import pins
from kcache.store.files import Address
from kcache.support.errors import CompileError, KcacheError
from kcache.tools.log import relocated
from kcache.tools.nvrtc import leading_includes as pch

_FETCHES_AT_ONCE = 16

T = TypeVar("T")


class Executor(Protocol):
    """Where a warm's kernels are compiled: worker processes here, or a cluster."""

    slots: int

    def check_target(self, target: str) -> None: ...
    def compile(self, job: Job, precompile: bool = False) -> Entry: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Outcome:
    """What became of one kernel for one target."""

    name: str
    arch: str
    status: str  # built, cached or failed; when only checking, cached, missing or stale
    key: str | None = None
    reason: str | None = None  # why it was, or would be, compiled
    error: str | None = None
    origin: str | None = None  # store, layer, remote or compiler
    stored: bool = False
    seconds: float = 0
    defines: tuple[str, ...] = ()
    log: str = ""
    binary: bytes = field(default=b"", repr=False)
    generated: bool = field(default=False, repr=False)  # CuPy wrote its source


Progress = Callable[[Outcome, int], None]  # each outcome as it is known, and how many there are


class Warm:
    def __init__(
        self, pipeline: Pipeline, jobs: Sequence[Job], must_store: bool, progress: Progress | None
    ) -> None:
        self._pipeline = pipeline
        self._jobs = jobs
        self._must_store = must_store
        self._progress = progress
        self._outcomes: dict[int, Outcome] = {}
        self._in_store: list[Entry] = []

    def check(self) -> list[Outcome]:
        for number in self._look_up(count=False):
            kind, reason, _ = self._pipeline.explain(self._jobs[number])
            status = "stale" if kind in ("source", "header", "compiler") else "missing"
            self._finish(number, status, reason=reason)
        return self._in_order()

    def run(self, new_executor: Callable[[], Executor], pin: str | None) -> list[Outcome]:
        pipeline = self._pipeline
        missing = self._look_up(count=True)
        if missing and pipeline.settings.remote:
            fetches = {number: partial(pipeline.fetch, self._jobs[number]) for number in missing}
            _in_threads(fetches, _FETCHES_AT_ONCE, self._answered)
            missing = [number for number in missing if number not in self._outcomes]
        if missing:
            with closing(new_executor()) as executor:
                self._compile(missing, executor)
        if pin is not None and all(outcome.stored for outcome in self._outcomes.values()):
            self._pin(pin)
        return self._in_order()

    def _look_up(self, count: bool) -> list[int]:
        """Returns the numbers of the jobs that missed."""
        for number, job in enumerate(self._jobs):
            self._answered(number, self._pipeline.find(job, count))
        return [number for number in range(len(self._jobs)) if number not in self._outcomes]

    def _compile(self, missing: list[int], executor: Executor) -> None:
        pipeline, jobs = self._pipeline, [self._jobs[number] for number in missing]
        # Explained before anything is built, or a job would be compared with its own batch.
        misses = [pipeline.explain(job) for job in jobs]
        recorded = {j.request.source_digest: m.seconds for j, m in zip(jobs, misses, strict=True)}
        steps = schedule.plan(jobs, executor.slots, pipeline.settings.pch, recorded)
        for target in dict.fromkeys(job.request.arch for job in jobs):
            executor.check_target(target)

        def build(job: Job, miss: Miss, precompile: bool) -> Answer | tuple[Miss, CompileError]:
            try:
                return pipeline.build(job, lambda job: executor.compile(job, precompile), miss)
            except CompileError as error:
                return miss, error

        def finish(number: int, result: Answer | tuple[Miss, CompileError]) -> None:
            if isinstance(result, Answer):
                self._answered(number, result)
            else:
                self._finish(number, "failed", reason=result[0].reason, error=str(result[1]))

        builds = {missing[n]: partial(build, jobs[n], misses[n], pre) for n, pre in steps}
        _in_threads(builds, executor.slots, finish)

    def _answered(self, number: int, answer: Answer | None) -> None:
        if answer is None:
            return
        entry, built = answer.entry, answer.origin == "compiler"
        error = answer.unstored if self._must_store else None
        if answer.unstored and not error:
            self._pipeline.warn_once("unstored", answer.unstored)
        if self._must_store and not error and answer.watch is None:
            error = f"a header of {entry.name} changed while it compiled; warm again"
        if answer.origin != "layer":
            self._in_store.append(entry)
        self._finish(
            number,
            "failed" if error else "built" if built else "cached",
            key=entry.key,
            reason=answer.reason,
            error=error,
            origin=answer.origin,
            stored=not (answer.unstored or error),
            seconds=entry.built.seconds if built else 0,
            log=relocated(entry.log, entry.built.site, self._jobs[number].site),
            binary=entry.binary,
            generated=pch.is_generated(self._jobs[number]),
        )

    def _finish(self, number: int, status: str, **details: Any) -> None:
        job = self._jobs[number]
        outcome = Outcome(
            job.name, job.request.arch, status, defines=job.request.defines, **details
        )
        self._outcomes[number] = outcome
        if self._progress:
            self._progress(outcome, len(self._jobs))

    def _in_order(self) -> list[Outcome]:
        return [self._outcomes[number] for number in range(len(self._jobs))]

    def _pin(self, name: str) -> None:
        store = self._pipeline.store
        if any(outcome.origin == "layer" for outcome in self._outcomes.values()):
            self._pipeline.warn_once(
                "pin", "a pin can't protect entries in a layer; pin them there"
            )
        try:
            with pins.lock(store):
                pins.write(store, name, (o.key for o in self._outcomes.values() if o.key))
        except OSError as error:
            raise KcacheError(f"can't write the pin to {store.root}: {error.strerror}") from None
        for entry in self._in_store:  # a prune may have taken it before the pin was there
            gone = store.size(Address(entry.request_digest, entry.key)) is None
            if gone and (problem := self._pipeline.publish(entry)):
                raise KcacheError(problem)


def _in_threads(
    tasks: Mapping[int, Callable[[], T]], threads: int, finish: Callable[[int, T], None]
) -> None:
    """Run `tasks` in order, and `finish` each on this thread.

    The threads are daemons, unlike an executor's, so that Ctrl-C waits for no lock or remote.
    """
    waiting = list(tasks.items())[::-1]
    done: queue.SimpleQueue[tuple[int, T] | BaseException] = queue.SimpleQueue()

    def work() -> None:
        while True:
            try:
                number, task = waiting.pop()
            except IndexError:
                return
            try:
                done.put((number, task()))
            except BaseException as error:
                done.put(error)

    try:
        for _ in range(min(threads, len(tasks))):
            threading.Thread(target=work, daemon=True).start()
        for _ in tasks:
            if isinstance(result := done.get(), BaseException):
                raise result
            finish(*result)
    finally:
        waiting.clear()
