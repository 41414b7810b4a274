"""Many jobs at once: look all of them up, then have the rest compiled in parallel."""

import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from kcache.engine import schedule
from kcache.engine.engine import Engine
from kcache.engine.stores import Answer
from kcache.inputs.sources import Item
from kcache.model.entry import Entry
from kcache.model.reasons import Miss, Origin, Reason, Status, Verdict
from kcache.model.request import Compiler, Job
from kcache.service.connection import Cancel
from kcache.service.orders import Cluster, Priority
from kcache.store import pins
from kcache.store.files import Address
from kcache.support.errors import CompileError, KcacheError
from kcache.support.logs import Gaps
from kcache.tools.log import relocated
from kcache.tools.tool import Precompile

_FETCHES_AT_ONCE = 16

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    """What became of one kernel for one target. Its status and origin compare equal to text."""

    name: str
    arch: str
    status: Status
    key: str | None = None
    reason: str | None = None  # why it was, or would be, compiled
    error: str | None = None
    origin: Origin | None = None
    stored: bool = False
    seconds: float = 0
    defines: tuple[str, ...] = ()
    log: str = ""
    binary: bytes = field(default=b"", repr=False)
    cause: str | None = None  # the reason in plain words
    refused: bool = False  # the compiler said no; a recorded program may expect that
    generated: bool = field(default=False, repr=False)  # a client wrote its source, not a person


Progress = Callable[[Outcome, int], None]  # each outcome as it is known, and how many there are


class Batch:
    """One `build` or `warm`. Only `warm` has `gaps`, and fails a kernel that is in no store."""

    def __init__(
        self, engine: Engine, items: Sequence[Item], gaps: Gaps | None, progress: Progress | None
    ) -> None:
        self._engine = engine
        self._stores = engine.stores
        self._jobs = [item.job for item in items]
        self._recipes = [item.recipe for item in items]
        self._gaps = gaps
        self._must_store = gaps is not None
        self._progress = progress
        self._cancel = Cancel()
        self._outcomes: dict[int, Outcome] = {}
        self._in_store: list[Entry] = []

    def check(self) -> list[Outcome]:
        for number, job in enumerate(self._jobs):
            if outdated := self._recipes[number].outdated:
                self._finish(number, Status.STALE, Miss(Reason.PACKAGE, outdated))
            else:
                self._answered(number, self._stores.find(job))
        for number in self._missing():
            miss = self._explained(self._jobs[number])
            status = Status.STALE if miss.kind.is_staleness else Status.MISSING
            self._finish(number, status, miss)
        self._report_gaps()
        return self._in_order()

    def run(
        self, slots: int | None, cluster: Cluster | None = None, pin: str | None = None
    ) -> list[Outcome]:
        """`slots` is how many to compile at once, if not as many as suit the machine."""
        engine = self._engine
        try:
            for number, job in enumerate(self._jobs):
                self._answered(number, engine.find(job))
            if engine.has_remote and (missing := self._missing()):
                fetch = partial(engine.fetch, cancel=self._cancel)
                # The first goes alone, or every thread would start a service and read the headers.
                self._answered(missing[0], fetch(self._jobs[missing[0]]))
                fetches = {n: partial(fetch, self._jobs[n]) for n in missing[1:]}
                _in_threads(fetches, _FETCHES_AT_ONCE, self._answered)
            if missing := self._missing():
                self._compile(missing, slots, cluster)
        finally:
            self._cancel.set()
        self._report_gaps()
        if pin is not None and all(outcome.stored for outcome in self._outcomes.values()):
            self._pin(pin)
        return self._in_order()

    def _explained(self, job: Job) -> Miss:
        from kcache.engine import explain  # only now, while the service is starting

        return explain.miss(self._stores, job)

    def _report_gaps(self) -> None:
        if self._gaps is None:
            return
        for number, outcome in sorted(self._outcomes.items()):
            if outcome.refused and self._recipes[number].verdict is Verdict.UNTRIED:
                self._gaps.warn(
                    f"the compiler refuses {outcome.name}, which a program missed; it would now"
                    f" get the same answer:\n{outcome.log.rstrip()}"
                )
        self._gaps.raise_if_strict()

    def _missing(self) -> list[int]:
        return [number for number in range(len(self._jobs)) if number not in self._outcomes]

    def _compile(self, missing: list[int], slots: int | None, cluster: Cluster | None) -> None:
        engine, jobs = self._engine, [self._jobs[number] for number in missing]
        targets: dict[Compiler, set[str]] = {}
        for job in jobs:
            targets.setdefault(job.compiler, set()).add(job.request.arch)
        for compiler in targets:
            engine.start(compiler)
        # Explained before anything is built, or a job would be compared with its own batch.
        misses = [self._explained(job) for job in jobs]
        costs = schedule.costs(jobs, misses, engine.may_precompile)

        def build(
            number: int, miss: Miss, precompile: Precompile
        ) -> Answer | tuple[Miss, CompileError]:
            order = {"priority": Priority.BATCH, "slots": slots, "cluster": cluster, "remote": ""}
            order |= {"precompile": precompile, "stores_refusal": self._may_be_refused(number)}
            try:
                return engine.build(self._jobs[number], self._cancel, miss=miss, **order)
            except CompileError as error:
                return miss, error

        def finish(number: int, result: Answer | tuple[Miss, CompileError]) -> None:
            if isinstance(result, Answer):
                self._answered(number, result)
            else:
                miss, error = result
                self._finish(number, Status.FAILED, miss, error=str(error))

        try:
            suitable = [engine.prepare(c, sorted(each), cluster)[1] for c, each in targets.items()]
            slots = slots or min(suitable)
            steps = schedule.plan(costs, slots, engine.keeps_headers)
            builds = {missing[n]: partial(build, missing[n], misses[n], pre) for n, pre in steps}
            _in_threads(builds, slots, finish)
        finally:
            if cluster:
                self._cancel.set()
                engine.release(cluster)

    def _may_be_refused(self, number: int) -> bool:
        return self._recipes[number].verdict is not Verdict.COMPILED

    def _answered(self, number: int, answer: Answer | None) -> None:
        if answer is None:
            return
        entry, job, built = answer.entry, self._jobs[number], answer.origin is Origin.COMPILER
        log = relocated(entry.log, entry.built.site, job.site)
        if entry.refused and not self._may_be_refused(number):
            refusal = str(entry.refusal(job.name, log))
            self._finish(number, Status.FAILED, answer.miss, error=refusal, refused=True)
            return
        error = answer.unstored if self._must_store else None
        if answer.unstored and not error:
            self._engine.warnings.once(answer.unstored, "unstored")
        if self._must_store and not error and answer.watch is None:
            error = f"a header of {entry.name} changed while it compiled; warm again"
        if answer.origin is not Origin.LAYER:
            self._in_store.append(entry)
        self._finish(
            number,
            Status.FAILED if error else Status.BUILT if built else Status.CACHED,
            answer.miss,
            key=entry.key,
            error=error,
            origin=answer.origin,
            stored=not (answer.unstored or error),
            seconds=entry.built.seconds if built else 0,
            log=log,
            binary=entry.binary,
            refused=entry.refused,
            generated=job.is_generated,
        )

    def _finish(self, number: int, status: Status, miss: Miss | None, **details: Any) -> None:
        job = self._jobs[number]
        if miss:
            details |= {"reason": miss.explanation, "cause": miss.cause or None}
        outcome = Outcome(
            job.name, job.request.arch, status, defines=job.request.defines, **details
        )
        self._outcomes[number] = outcome
        if self._progress:
            self._progress(outcome, len(self._jobs))

    def _in_order(self) -> list[Outcome]:
        return [self._outcomes[number] for number in range(len(self._jobs))]

    def _pin(self, name: str) -> None:
        store = self._stores.own
        if any(outcome.origin is Origin.LAYER for outcome in self._outcomes.values()):
            self._engine.warnings.once("a pin can't protect entries in a layer; pin them there")
        try:
            with pins.lock(store):
                pins.write(store, name, (o.key for o in self._outcomes.values() if o.key))
        except OSError as error:
            raise KcacheError(f"can't write the pin to {store.root}: {error.strerror}") from None
        for entry in self._in_store:  # a prune may have taken it before the pin was there
            if store.size(Address.of(entry)) is None and (problem := self._stores.publish(entry)):
                raise KcacheError(problem)


def _in_threads(
    tasks: Mapping[int, Callable[[], T]], threads: int, finish: Callable[[int, T], None]
) -> None:
    """Run `tasks` in order, and `finish` each on this thread.

    The threads are daemons, unlike an executor's, so that Ctrl-C waits for none of them.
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
        started = 0
        with suppress(RuntimeError):  # at a process limit, fewer must do
            while started < min(threads, len(tasks)):
                threading.Thread(target=work, daemon=True).start()
                started += 1
        if not started:
            work()
        for _ in tasks:
            if isinstance(result := done.get(), BaseException):
                raise result
            finish(*result)
    finally:
        waiting.clear()
