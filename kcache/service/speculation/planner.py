"""Decide at each miss what to compile speculatively, and track whether the predictions hold."""

import math
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import partial

from kcache import tools
from kcache.cache import schedule
from kcache.cache.lookup import Stores
from kcache.ipc.messages import CompileOptions, Goal, Priority
from kcache.model import targets
from kcache.model.request import Job
from kcache.service.speculation.compile_queue import CompileQueue, SpeculativeCompile
from kcache.store import speculative
from kcache.tools.running import Precompile
from kcache.util import caller

# Predicted compiles pause after this many unpredicted misses in a row. They resume at a miss that
# was predicted, or that follows the use of a speculative entry.
_MOST_UNPREDICTED_MISSES = 3
_MISSES_OF_A_COLD_START = 3
_SLOTS_FOR_PCH_SEEDS = 4
_MOST_SEEDED_GROUPS = 4  # each PCH is large, and in a sweep over -D options none is used again
_FETCHES_AT_ONCE = 16


class Planner:
    """Picks the speculative compiles for one store's programs, on a thread so no request waits."""

    def __init__(self, stores: Stores, queue: CompileQueue) -> None:
        self.queue = queue
        self._stores = stores
        self._executor = ThreadPoolExecutor(1)
        self._asked: dict[str, object] = {}  # the requests that a program is waiting for
        self._predicted: dict[str, float] = {}  # when each request was last predicted
        self._unused: set[str] = set()  # queued requests that are not yet known to be used
        self._recordings_read: set[object] = set()
        self._has_seeded_modules = False
        self._seeded_groups: set[str] = set()
        self._misses = self._unpredicted_misses = 0

    def close(self) -> None:
        self.queue.close()
        self._executor.shutdown(wait=False, cancel_futures=True)

    def expect(self, options: CompileOptions, target: str) -> None:
        """Queue speculative compiles for the GPU `target` from a starting program's recordings.

        Those are the files that `run --warm` names, or else the nearest manifest's. They are read
        on the planner's thread, so this returns at once.
        """
        self._submit(partial(self._read_recordings, options, target))

    @contextmanager
    def during(self, job: Job, options: CompileOptions) -> Iterator[None]:
        """Wrap the fetch or compile of a missed job, and meanwhile predict and queue the next ones.

        If another rank is already waiting for the same request, do nothing.
        """
        request, token = job.request.digest, object()
        if self._asked.setdefault(request, token) is not token:
            yield
            return
        # A predicted request that misses and is not pending has changed headers, so predict again.
        since = -math.inf if request in self.queue.pending else time.monotonic()
        self._submit(partial(self._after_miss, job, options, since))
        try:
            yield
        finally:
            del self._asked[request]

    def _submit(self, task: Callable[[], None]) -> None:
        context = Context()  # with the program's folder, but not its log, which may be closed
        context.run(caller.current.set, caller.current.get())
        with suppress(RuntimeError):  # at a process limit, or once it is closed
            self._executor.submit(context.run, task).add_done_callback(_print_any_error)

    def _read_recordings(self, options: CompileOptions, target: str) -> None:
        """Queue the program's recorded kernels for `target`, once. Skip `targets.DEFAULT`."""
        # Imported on the planner's thread, where no request waits for the import.
        from kcache.service.speculation import predictors

        speculation = options.speculation
        assert speculation
        cwd = context.cwd if (context := caller.current.get()) else ""
        key = (
            speculation.recordings or cwd,
            target and targets.number(target),
            speculation.profiles,
        )
        if key not in self._recordings_read and target != targets.DEFAULT:
            self._recordings_read.add(key)
            self._add(predictors.from_recordings(speculation, cwd, target), options)

    def _after_miss(self, job: Job, options: CompileOptions, since: float) -> None:
        from kcache.service.speculation import predictors

        assert options.speculation
        self._misses += 1
        self._read_recordings(options, job.request.arch)
        if self._predicted.get(job.request.digest, -math.inf) <= since:
            self._stores.usage_log.flush_periodically()  # the index knows what programs asked for
            predicted = predictors.from_history(self._stores, job, options.speculation.program)
            self._add(predicted, options)
        if job.request.digest in self._predicted:
            self._unpredicted_misses = 0
        else:
            self._unpredicted_misses = 1 if self._were_any_used() else self._unpredicted_misses + 1
            if options.precompile is None and self.queue.slots.count >= _SLOTS_FOR_PCH_SEEDS:
                if job.context.is_native:
                    self._seed_own_pch(job, options)
                elif not self._has_seeded_modules and self._is_cold_start(job):
                    self._has_seeded_modules = True
                    seeds = predictors.pch_seeds(job, options.speculation.modules)
                    self._add_pch_seeds(seeds, options)
        self.queue.trust_predictions(self._unpredicted_misses < _MOST_UNPREDICTED_MISSES)

    def _were_any_used(self) -> bool:
        """Return whether a speculative entry seems to have been used since the last call.

        Each such entry has a marker file (store/speculative.py) until its first use. A finished
        compile with no marker counts as used, even if it failed.
        """
        built = self._unused - self.queue.pending
        used = {each for each in built if not speculative.is_waiting(self._stores.own, each)}
        self._unused -= used
        return bool(used)

    def _seed_own_pch(self, job: Job, options: CompileOptions) -> None:
        """Have an idle core build a slow job's PCH, for the later jobs with the same includes.

        The job itself does not wait for it. Each PCH is queued only once.
        """
        cost, seeded = tools.of(job).cost(job), self._seeded_groups
        if cost.is_worth_a_pch and cost.group not in seeded and len(seeded) < _MOST_SEEDED_GROUPS:
            seeded.add(cost.group)
            self._add_pch_seeds([tools.of(job).pch_seed(job)], options)

    def _is_cold_start(self, job: Job) -> bool:
        """Return whether many more generated kernels like `job` seem likely to miss.

        They do if the store has no entries yet, or after `_MISSES_OF_A_COLD_START` misses. A kernel
        with -D options or debug paths is not like the others.
        """
        is_cold = self._misses >= _MISSES_OF_A_COLD_START
        is_cold = is_cold or not self._stores.own.has_entries()
        return is_cold and job.is_generated and not job.request.defines and not job.request.paths

    def _add_pch_seeds(self, jobs: Iterable[Job], options: CompileOptions) -> None:
        """Queue jobs that are compiled only for the PCHs that they leave behind."""
        options = options._replace(
            goal=Goal.COMPILE_ONLY, priority=Priority.SPECULATIVE, precompile=Precompile.SHARED
        )
        self.queue.add([SpeculativeCompile(job, options, is_certain=True) for job in jobs])

    def _add(self, jobs: Iterable[Job], options: CompileOptions) -> None:
        """Note the jobs as predicted, and queue those not stored, fetchable or under way."""
        by_request = {job.request.digest: job for job in jobs}
        missing = list(filter(self._is_missing, by_request.values()))
        if missing and options.remote:
            with ThreadPoolExecutor(_FETCHES_AT_ONCE) as threads:
                threads.map(partial(self._fetch, options), missing)
            missing = list(filter(self._is_missing, missing))
        links = [job for job in missing if job.parts]
        missing = [job for job in missing if not job.parts]
        costs = schedule.costs(missing, may_precompile=options.precompile is None)
        options = options._replace(priority=Priority.SPECULATIVE, stores_errors=False, remote="")
        planned = []
        for number, mode in schedule.plan_speculative(costs, max(1, self.queue.slots.count - 1)):
            group = costs[number].group if mode is Precompile.SHARED else ""
            job_options = options._replace(precompile=mode)
            planned.append(SpeculativeCompile(missing[number], job_options, group))
        # Links go last, since they wait for their parts.
        planned += (SpeculativeCompile(job, options) for job in links)
        self._unused.update(job.request.digest for job in missing)
        self.queue.add(planned)
        self._predicted |= dict.fromkeys(by_request, time.monotonic())

    def _fetch(self, options: CompileOptions, job: Job) -> None:
        self.queue.check()
        self.queue.speculator.fetch(job, options, self.queue.check)

    def _is_missing(self, job: Job) -> bool:
        is_under_way = job.request.digest in self._asked or job.request.digest in self.queue.pending
        return not is_under_way and not self._stores.find(self._stores.with_link_inputs(job) or job)


def _print_any_error(task: Future[None]) -> None:
    """Print a planning task's exception, if any. Only speculative compiles are lost by it.

    With KCACHE_LOG=debug, the service's stderr is the program's, so the traceback is seen there.
    """
    if not task.cancelled() and (error := task.exception()):
        traceback.print_exception(error)
