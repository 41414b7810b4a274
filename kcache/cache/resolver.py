"""Resolve a job to an entry: look in the stores, ask the service on a miss, and report it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kcache.cache.lookup import Stores, origin_of
from kcache.cache.reporter import Reporter
from kcache.inputs import source_versions
from kcache.ipc.answer import Answer
from kcache.model import entryfile
from kcache.model.entry import Entry, Head, Includes, Inputs, key_ending
from kcache.model.reasons import Miss, Origin, Requester, Verdict
from kcache.model.request import Job
from kcache.settings import Settings
from kcache.tools import clock, variables
from kcache.util.errors import FrozenMissError, NoCompilerError

if TYPE_CHECKING:  # a hit imports nothing of the service
    from kcache.ipc.client import ServiceClient
    from kcache.ipc.connection import Cancel
    from kcache.ipc.messages import CompileOptions, SpeculationContext


class Resolver:
    """Turns jobs into entries for every client. Safe under threads and forks."""

    def __init__(
        self,
        stores: Stores,
        service: Callable[[], ServiceClient],
        reporter: Reporter,
        settings: Settings,
        speculation: Callable[[], SpeculationContext | None],
    ) -> None:
        """While frozen, `get` compiles nothing. `service` is not called for a hit.

        Before `get` compiles, it calls `speculation` for a description of the program, from which
        the service predicts its next kernels. A result of None turns that off.
        """
        self._stores = stores
        self._service = service
        self._reporter = reporter
        self.warnings = reporter.warnings
        self._settings, self._is_frozen = settings, settings.frozen
        self._speculation = speculation
        self._requester = Requester.PROGRAM

    def for_requester(self, requester: Requester) -> Resolver:
        """Return a resolver like this one, whose lookups count as those of `build` or `warm`."""
        from copy import copy

        other = copy(self)
        other._requester = requester
        return other

    def get(
        self,
        job: Job,
        cancel: Cancel | None = None,
        check_entry: Callable[[Entry], None] = lambda _: None,
        session: str = "",
        miss: Miss | None = None,
    ) -> Answer:
        """Find or compile the entry that a running program waits for, and report the request.

        The entry may be a compile error, and may not have been stored. `check_entry` may raise
        Uncacheable to reject it, and a local hit is then not counted. `session` names a link that a
        worker has open. `miss` is the reason to give for a miss, if the client knows it. A miss
        raises FrozenMissError while frozen, or else NoCompilerError if the compiler is not
        installed.
        """
        if answer := self._stores.find(job):
            check_entry(answer.entry)
            variables.check(answer.entry)
            answer = self._reporter.used(job, answer, self._requester)
        # Reading the file that the source names takes time, so do it only for a miss.
        versioned = job if answer and not answer.miss else source_versions.with_named_file(job)
        if not answer:
            answer = self._resolve_miss(versioned, cancel, session, miss)
            check_entry(answer.entry)
        if answer.miss:
            self._reporter.missed(
                versioned, answer.miss, answer.entry.verdict, answer.entry.built.seconds
            )
        self._reporter.requested(job, answer.entry.verdict, answer.entry.built.seconds)
        if answer.unstored:
            warning = f"{answer.unstored}; kernels will be compiled again next time"
            self.warnings.once(warning, "unstored")
        return answer

    def get_link(self, job: Job) -> Entry | None:
        """Find or make a link's entry, as `get` does. Return None if the driver must link instead.

        That is if the link fails, or if it misses while frozen or with no linker installed.
        """
        if job.compiler.missing and not (self._stores.find(job) or self.fetch(job)):
            self._reporter.requested(job, Verdict.COMPILED)  # `warm` may run where a linker exists
            return None
        with suppress(FrozenMissError):
            if not (entry := self.get(job).entry).failed:
                return entry
        return None

    def find(self, job: Job) -> Answer | None:
        """Return a fresh entry from the store or a layer and count the hit, or else return None.

        Raises Uncacheable if the compiler reads an environment variable that is set here, and that
        the entry was built without.
        """
        if not (answer := self._stores.find(job)):
            return None
        variables.check(answer.entry)
        return self._reporter.used(job, answer, self._requester)

    def fetch(self, job: Job, cancel: Cancel | None = None) -> Answer | None:
        """Return a fresh entry from the remote and count the hit, or else return None."""
        job, started = clock.stamped(job), time.monotonic()
        reply = self._service().fetch(job, cancel)
        answer = reply and self._checked(job, reply, started)
        return answer if answer and answer.freshness else None

    def build(self, job: Job, options: CompileOptions, cancel: Cancel | None = None) -> Answer:
        """Have the service find or compile the job's entry, and check it against the headers here.

        A stale entry is compiled again, once, unless it has just been compiled without a PCH. The
        answer's `freshness` is None if the final entry is stale too.
        """
        from kcache.ipc.messages import Goal
        from kcache.tools.running import Precompile

        job, started = clock.stamped(job), time.monotonic()
        answer = self._checked(job, self._service().build(job, options, cancel), started)
        is_plain_compile = answer.origin is Origin.COMPILER and not answer.entry.built.pch
        if answer.freshness or is_plain_compile:
            return answer
        # The entry is stale here, as when a header has changed meanwhile, so compile it plainly.
        options = options._replace(goal=Goal.REBUILD, precompile=Precompile.NEVER)
        return self._checked(job, self._service().build(job, options, cancel), started)

    def by_key(self, request: str, ending: str, may_fetch: bool = True) -> Iterator[Answer]:
        """Yield the entries of a request's digest whose keys end in `ending`, nearest first.

        The remote is asked only if the caller goes on past all the local ones. Nothing is counted.
        """
        seen = []
        for store, entry in self._stores.entries(request, ending):
            seen.append(entry.key)
            yield Answer(entry, origin_of(store))
        while may_fetch and self._settings.lookup_remote and self._service().options.remote:
            if not (fetched := self._service().fetch_by_key(request, ending, seen)):
                return
            seen.append(fetched.key)
            yield Answer(fetched, Origin.REMOTE)

    def candidates(self, job: Job) -> Iterator[Answer]:
        """Yield each fresh entry of a job that its client makes itself. It reports one to `use`."""
        request = job.request.digest
        found = self.by_key(request, key_ending(request, job.conditions))
        return (each for each in found if self._stores.match(each.entry, job))

    def use(self, job: Job, answer: Answer, spent: float = 0) -> None:
        """Count a hit that took `spent` seconds to load, and add it to any recording."""
        self._reporter.used(job, answer, self._requester, spent)
        self._reporter.requested(job, Verdict.COMPILED, key=answer.entry.key)

    def explain(self, job: Job) -> Miss:
        from kcache.cache.explain import nearest

        if job.compiler.tool:  # index this run's builds, to compare with them
            self._stores.usage_log.flush_periodically()
        return nearest.explain_miss(self._stores, job, diffs=True)

    def note_miss(self, job: Job) -> None:
        """Explain, count and journal the miss of a job that its client will make itself."""
        self._reporter.left_to_client(job, self.explain(job))

    def put(self, job: Job, files: Mapping[str, bytes], seconds: float, **more: Any) -> None:
        """Call `keep` for the files that a client has made. `more` are the entry's other fields."""
        head = Head.of(job, Includes(), seconds, **more)
        self.keep(job, entryfile.create(head, Inputs(job.request), files))

    def keep(self, job: Job, entry: Entry, miss: Miss | None = None) -> None:
        """Record what a client has made, and store it unless frozen. Report any `miss` first."""
        if miss:
            self._reporter.left_to_client(job, miss)
        if not self._is_frozen:
            if problem := self._stores.publish(entry):
                warning = f"{problem}; {job.name} and the like are not kept"
                self.warnings.once(warning, "unstored")
            elif self._settings.auto_prune:
                self._service().note_write()
        self._reporter.made(job, entry)

    def _checked(self, job: Job, reply: Answer, started: float) -> Answer:
        """Return the service's reply with `freshness` set, and count its use unless it is stale.

        The wait since `started`, as for another rank's compile, is not time saved.
        """
        freshness = self._stores.match(reply.entry, job)
        answer = reply._replace(freshness=freshness)
        waited = time.monotonic() - started
        return self._reporter.used(job, answer, self._requester, waited) if freshness else answer

    def _resolve_miss(
        self, job: Job, cancel: Cancel | None, session: str, miss: Miss | None
    ) -> Answer:
        """Have the service fetch or compile the job. While frozen or with no compiler, only fetch.

        If that fetch finds nothing, raise FrozenMissError (after reporting the miss) while frozen,
        or else NoCompilerError.
        """
        if not (self._is_frozen or job.compiler.missing):
            options = self._service().options
            options = options._replace(speculation=self._speculation(), session=session, miss=miss)
            return self.build(job, options, cancel)
        if answer := self.fetch(job, cancel):
            return answer
        if not self._is_frozen:
            raise NoCompilerError(job.compiler.missing)
        from kcache.cache.explain import causes, nearest

        miss = miss or nearest.explain_miss(self._stores, job, diffs=True)
        remedy = self._reporter.missed_while_frozen(job, miss)
        raise FrozenMissError(
            f"kcache is frozen, and {job.name} for {job.request.arch} is not in"
            f" {self._stores.own.root}: {causes.describe(miss)}\n{remedy}"
        )
