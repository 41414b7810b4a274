"""Build many jobs at once: look them all up, then compile the missing ones in parallel."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from kcache import tools
from kcache.cache import schedule
from kcache.cache.lookup import Stores
from kcache.cache.outcome import Outcome, Progress
from kcache.cache.pinning import Needed
from kcache.cache.resolver import Resolver
from kcache.inputs.sources import Item
from kcache.ipc.answer import Answer
from kcache.ipc.client import ServiceClient
from kcache.ipc.connection import Cancel
from kcache.ipc.messages import Cluster, Priority
from kcache.model.reasons import Miss, Origin, Reason, Requester, Status, Verdict
from kcache.model.request import COMMAND, Compiler, Job
from kcache.store.files import Address
from kcache.tools import clock
from kcache.tools.running import Precompile
from kcache.tools.source_paths import relocated
from kcache.util import units
from kcache.util.errors import CompileError, KcacheError, UnknownTargetError
from kcache.util.logs import DeploymentWarnings
from kcache.util.threads import in_threads

_FETCHES_AT_ONCE = 16
_MISSING_PART = Miss(Reason.NEW, "a part of it is not built")


class Batch:
    """The jobs of one `kcache build` or `kcache warm`. A job's number is its index in `items`.

    `deployment` collects warnings that the store may lack kernels that a program needs; under
    `--strict`, any of them makes `check` and `run` raise KcacheError at the end. `warm` passes one,
    and a kernel that can't be stored then fails. `build` passes None, and that is only a warning.

    A job can be left out: it then has no `Outcome`, and at most adds a warning to `deployment`.
    """

    def __init__(
        self,
        stores: Stores,
        resolver: Resolver,
        service: ServiceClient,
        items: Sequence[Item],
        deployment: DeploymentWarnings | None,
        progress: Progress | None,
    ) -> None:
        self._resolver = resolver.for_requester(Requester.WARM if deployment else Requester.BUILD)
        self._stores = stores
        self._service = service
        self._jobs = [item.job for item in items]
        self._specs = [item.spec for item in items]
        # The jobs that have an outcome, or are expected to get one.
        self._expected = {n for n, spec in enumerate(self._specs) if not spec.is_extra}
        self._deployment = deployment
        self._must_store = deployment is not None
        self._progress = progress
        self._cancel = Cancel()
        self.outcomes: dict[int, Outcome] = {}  # by the number of the item
        self._left_out: dict[int, str] = {}  # jobs that get no outcome, with the reason
        self._has_compiled = False
        self._needed = Needed(stores)

    def include(self, settled: Iterable[Outcome], found: Iterable[Address]) -> None:
        """Add the outcomes of entries that need no job, and the addresses of those that exist."""
        self._needed.addresses.update(found)
        added = dict(enumerate(settled, len(self._jobs)))
        self._expected.update(added)
        for number, outcome in added.items():
            self.outcomes[number] = outcome
            if self._progress:
                self._progress(outcome, len(self._expected))

    def check(self) -> list[Outcome]:
        """Look every job up in the store and its layers, and return the outcomes in item order.

        Compiles nothing, and ignores the remote.
        """
        looked_up = set()
        for wave in self._waves():
            looked_up.update(wave)
            for number in wave:
                if outdated := self._specs[number].outdated:
                    self._finish(number, Status.STALE, Miss(Reason.PACKAGE, outdated))
                else:
                    self._finish_with(number, self._stores.find(self._jobs[number]))
        self._leave_out_if_no_compiler(self._missing())
        for number in self._missing():
            miss = self._explained(self._jobs[number]) if number in looked_up else _MISSING_PART
            status = Status.STALE if miss.kind.is_staleness else Status.MISSING
            self._finish(number, status, miss)
        self._judge_deployment(is_check=True)
        return self._in_order()

    def run(
        self, slots: int | None, cluster: Cluster | None = None, pin: str | None = None
    ) -> list[Outcome]:
        """Look every job up, compile the missing ones, and return the outcomes in item order.

        `slots` is how many to compile at once; None lets the service choose. If `pin` is given and
        every outcome is stored, the entries are protected from pruning under that name.
        """
        try:
            for wave in self._waves():
                self._look_up(wave)
                self._leave_out_if_no_compiler(self._missing(wave))
                if missing := self._missing(wave):
                    self._compile(missing, slots, cluster)
        finally:
            self._cancel.set()
            if cluster and self._has_compiled:
                self._service.release(cluster)
        self._leave_out_if_no_compiler(self._missing())
        for number in self._missing():
            name = self._jobs[number].name
            error = f"{name} can't be linked, since {_MISSING_PART.explanation}"
            self._finish(number, Status.FAILED, None, error=error)
        self._judge_deployment(is_pinned=pin is not None)
        if pin is not None and all(outcome.stored for outcome in self.outcomes.values()):
            if any(outcome.origin is Origin.LAYER for outcome in self.outcomes.values()):
                self._resolver.warnings.once(
                    "a pin can't protect entries in a layer; pin them there"
                )
            self._needed.pin(pin)
        return self._in_order()

    def _waves(self) -> Iterator[list[int]]:
        """Yield groups of job numbers: first the compiles, then links as their inputs get stored.

        The caller must handle each group before it takes the next. A link with an input that is
        never stored is never yielded.
        """
        # With no compiler installed, a lookup accepts an entry from any build. That would not help
        # a native job, whose program brings its own compiler.
        native = [number for number, job in enumerate(self._jobs) if job.context.is_native]
        self._leave_out_if_no_compiler(native)
        links = {number for number in self._missing() if self._jobs[number].parts}
        compiles = [number for number in self._missing() if number not in links]
        # An extra job may have a listed one's request, and must not take the credit for its build.
        yield [number for number in compiles if not self._specs[number].is_extra]
        yield [number for number in compiles if self._specs[number].is_extra]
        while wave := [n for n in sorted(links) if self._fill_in_inputs(n)]:
            links.difference_update(wave)
            yield wave

    def _fill_in_inputs(self, number: int) -> bool:
        """Put the stored binaries of a link's inputs into its job. Return False if one has none."""
        whole = self._stores.with_link_inputs(self._jobs[number])
        self._jobs[number] = whole or self._jobs[number]
        return whole is not None

    def _look_up(self, wave: list[int]) -> None:
        """Finish the jobs of `wave` that have a fresh entry in the store, a layer or the remote."""
        for number in wave:
            self._finish_with(number, self._resolver.find(self._jobs[number]))
        if self._service.options.remote and (missing := self._missing(wave)):
            fetch = partial(self._resolver.fetch, cancel=self._cancel)
            # Fetch one job first, or every thread would start a service and read the headers.
            self._finish_with(missing[0], fetch(self._jobs[missing[0]]))
            fetches = {n: partial(fetch, self._jobs[n]) for n in missing[1:]}
            in_threads(fetches, _FETCHES_AT_ONCE, self._finish_with)

    def _leave_out_if_no_compiler(self, numbers: list[int]) -> None:
        """Leave out those of the jobs whose compiler is not installed, if they are links or native.

        They need not fail the batch. The driver can do CuPy's links, and a native job comes from a
        program that calls a compiler library directly, and so can compile for itself.
        """
        for number in numbers:
            job = self._jobs[number]
            if job.compiler.missing and (job.parts or job.context.is_native):
                self._leave_out([number], job.compiler.missing)

    def _explained(self, job: Job) -> Miss:
        from kcache.cache.explain import nearest  # late, to overlap with the service's start

        return nearest.explain_miss(self._stores, job)

    def _judge_deployment(self, is_check: bool = False, is_pinned: bool = False) -> None:
        """Warn of what the store will lack, and raise KcacheError if that is not acceptable."""
        if self._deployment is None:
            return
        for number, outcome in sorted(self.outcomes.items()):
            if outcome.refused and self._specs[number].verdict is Verdict.UNTRIED:
                self._deployment.warn(
                    f"the compiler refuses {outcome.name}, which a program missed; it would now"
                    f" get the same answer:\n{outcome.log.rstrip()}"
                )
        alike: Counter[tuple[str | None, str]] = Counter()
        for number, why in sorted(self._left_out.items()):
            if not self._specs[number].is_extra:
                context = self._jobs[number].context
                alike[context.client if context.is_native else None, why] += 1
        for (client, why), count in alike.items():
            if client:
                what = f"{units.count(count, 'kernel')} of {client} can't be built"
            else:
                what = f"the driver will have to do {units.count(count, 'link')}"
            self._deployment.leave_out(f"{what}: {why}")
        self._deployment.raise_if_incomplete(is_check, is_pinned)

    def _leave_out(self, numbers: list[int], why: str) -> None:
        self._left_out |= dict.fromkeys(numbers, why)
        self._expected.difference_update(numbers)

    def _missing(self, among: Iterable[int] | None = None) -> list[int]:
        """Return the numbers of the jobs that are neither finished nor left out."""
        numbers = range(len(self._jobs)) if among is None else among
        return [n for n in numbers if n not in self.outcomes and n not in self._left_out]

    def _compile(self, missing: list[int], slots: int | None, cluster: Cluster | None) -> None:
        self._has_compiled = True
        by_compiler = defaultdict(list)
        for number in missing:
            by_compiler[self._jobs[number].compiler].append(number)
        for compiler in by_compiler:
            self._service.preload(compiler)
        # Explain the misses first, or a job would be compared with entries from its own batch.
        misses = {number: self._explained(self._jobs[number]) for number in missing}

        def build(number: int, precompile: Precompile) -> Answer | KcacheError:
            job = self._jobs[number]
            options = self._service.options._replace(
                priority=Priority.BATCH,
                remote="",  # `_look_up` has searched it already
                precompile=precompile,
                stores_errors=self._may_fail(number),
                slots=slots or 0,
                cluster=_cluster_for(job, cluster),
                miss=misses[number],
            )
            try:
                return self._resolver.build(job, options, self._cancel)
            except (CompileError, UnknownTargetError) as error:
                if isinstance(error, UnknownTargetError) and not job.context.is_native:
                    raise
                return error

        def finish(number: int, result: Answer | KcacheError) -> None:
            if isinstance(result, Answer):
                self._finish_with(number, result)
            else:
                self._finish(number, Status.FAILED, misses[number], error=str(result))

        suitable = [self._prepare(*each, cluster) for each in by_compiler.items()]
        slots = slots or min(filter(None, suitable), default=1)
        missing = self._missing(missing)
        jobs = [self._jobs[n].with_seconds(misses[n].seconds) for n in missing]
        costs = schedule.costs(jobs, may_precompile=self._service.options.precompile is None)
        pch_folder = self._service.options.pch_folder
        steps = schedule.plan(costs, slots, bool(pch_folder and pch_folder.fits_a_large_pch))
        builds = {missing[n]: partial(build, missing[n], precompile) for n, precompile in steps}
        in_threads(builds, slots, finish)

    def _prepare(self, compiler: Compiler, numbers: list[int], cluster: Cluster | None) -> int:
        """Have the service load the compiler of these jobs, and return how many may run at once.

        On an error, raise, unless each job is native or was not listed by the user. Then return 0
        and leave them all out; but after an unknown target keep them, since other targets may work.
        """
        jobs = [self._jobs[number] for number in numbers]
        targets = sorted({job.request.arch for job in jobs})
        try:
            return self._service.prepare(compiler, targets, _cluster_for(jobs[0], cluster))[1]
        except KcacheError as error:
            if not all(self._jobs[n].context.is_native or self._specs[n].is_extra for n in numbers):
                raise
            if not isinstance(error, UnknownTargetError):
                self._leave_out(numbers, str(error))
            return 0

    def _may_fail(self, number: int) -> bool:
        """Return whether a compile error is an acceptable result, to be cached like a binary.

        It is if the recorded program got an error too, or never got to compile the kernel.
        """
        return self._specs[number].verdict is not Verdict.COMPILED

    def _finish_with(self, number: int, answer: Answer | None) -> None:
        """Finish the job as built, cached or failed, according to `answer`. Do nothing for None."""
        if answer is None:
            return
        entry, job, built = answer.entry, self._jobs[number], answer.origin is Origin.COMPILER
        log = relocated(entry.log, entry.built.context, job.context)
        if entry.failed and not self._may_fail(number):
            compile_error = str(entry.compile_error(job.name, log))
            self._finish(number, Status.FAILED, answer.miss, error=compile_error, refused=True)
            return
        error = answer.unstored if self._must_store else None
        if answer.unstored and not error:
            self._resolver.warnings.once(answer.unstored, "unstored")
        if self._must_store and not error and answer.freshness is None:
            error = f"a header of {entry.name} changed while it compiled; warm again"
        if self._deployment and entry.clock_macros and not clock.now().is_fixed:
            problem = f"{job.name} will miss once its {' or '.join(entry.clock_macros)} has changed"
            self._deployment.leave_out(f"{problem}; set {clock.VARIABLE}, here and for the program")
        if answer.origin is not Origin.LAYER:
            self._needed.entries.append(entry)
        self._needed.addresses.update(map(Address.of, (entry, *tools.companions(entry))))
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
            refused=entry.failed,
            generated=job.is_generated or job.context.is_native,
        )

    def _finish(self, number: int, status: Status, miss: Miss | None, **details: Any) -> None:
        """Record the job's outcome, with `details` as further fields, and report progress.

        Leave the job out instead if the user did not list it (`is_extra`), or if it failed and its
        program calls the compiler directly (`is_native`).
        """
        job = self._jobs[number]
        if self._specs[number].is_extra or (status is Status.FAILED and job.context.is_native):
            self._leave_out([number], details.get("error") or "")
            return
        if miss:
            details |= {"reason": miss.explanation, "cause": miss.cause or None}
        details |= {"defines": job.request.defines, "tool": job.compiler.tool}
        outcome = Outcome(job.name, job.request.arch, status, **details)
        self.outcomes[number] = outcome
        if self._progress:
            self._progress(outcome, len(self._expected))

    def _in_order(self) -> list[Outcome]:
        return [self.outcomes[number] for number in sorted(self.outcomes)]


def _cluster_for(job: Job, cluster: Cluster | None) -> Cluster | None:
    """Return `cluster`, if any, set to the compiler library that its workers need for the job."""
    is_local = job.compiler.tool == COMMAND  # whose inputs include this machine's programs
    return None if is_local else cluster and cluster._replace(library=job.context.library)
