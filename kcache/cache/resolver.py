"""The one way from a job to an entry: the stores, in this process, and then the service."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kcache.cache.lookup import Answer, Stores
from kcache.cache.reporter import Reporter
from kcache.inputs import source_versions
from kcache.ipc import run_state
from kcache.ipc.connection import Cancel, Connection, StuckError
from kcache.ipc.messages import (
    Cluster,
    CompileOptions,
    Goal,
    MessageType,
    Priority,
    SpeculationContext,
)
from kcache.model import entryfile, targets
from kcache.model.entry import Entry
from kcache.model.reasons import Miss, Origin, Reason, Verdict
from kcache.model.request import Compiler, Job
from kcache.settings import Settings
from kcache.store import speculative
from kcache.tools import tool, variables
from kcache.tools.tool import Features, Precompile
from kcache.util import caller
from kcache.util.errors import FrozenMissError, InternalError, NoCompilerError
from kcache.util.logs import Warnings

SERVICE_MODULE = "kcache.service.main"  # whose `main` is the other half, in the service

_CLUSTER_PATIENCE_SECONDS = 60


class Resolver:
    """Serves programs, batches and the library alike. Safe under threads and forks."""

    def __init__(
        self,
        settings: Settings,
        stores: Stores,
        service: Connection,
        warnings: Warnings,
        reporter: Reporter,
        speculation: Callable[[], SpeculationContext | None],
    ) -> None:
        """`outlook` gives what the service needs to look ahead."""
        self._speculation = speculation
        self._started = run_state.started()
        self.stores = stores
        self.warnings = warnings
        self.reporter = reporter
        self.is_frozen = settings.frozen
        self._service = service
        self._options = CompileOptions(
            settings.dir,
            layers=settings.layers,
            remote=settings.remote,
            remote_timeout=settings.remote_timeout,
            timeout=settings.timeout,
            precompile=None if settings.pch else Precompile.NEVER,
            pch_folder=settings.pch_folder
            if settings.pch_folder.folder and settings.pch_folder.limit
            else None,
        )

    @property
    def has_remote(self) -> bool:
        """False too once it has failed, so that it costs a process only one wait."""
        return bool(self._options.remote)

    @property
    def may_precompile(self) -> bool:
        return self._options.precompile is None

    @property
    def keeps_headers(self) -> bool:
        return bool(self._options.pch_folder and self._options.pch_folder.fits_a_large_pch)

    def get(
        self,
        job: Job,
        cancel: Cancel | None = None,
        check: Callable[[Entry], None] = lambda _: None,
        session: str = "",
    ) -> Answer:
        """For a running program, which gets its kernel whatever is wrong with the store.

        `check` raises Uncacheable for an entry that the program can't be given, which is no hit.
        """
        if answer := self.stores.find(job):
            check(answer.entry)
            answer = self._counted(job, answer, for_program=True)
        # Only a miss pays for reading the file that the source names.
        versioned = job if answer and not answer.miss else source_versions.with_named_file(job)
        if not answer:
            answer = self._after_miss(versioned, cancel, session)
            check(answer.entry)
        if answer.miss:
            self.reporter.missed(versioned, answer.miss, answer.entry.verdict)
        self.reporter.asked(job, answer.entry.verdict)
        if answer.unstored:
            self.warnings.once(
                f"{answer.unstored}; kernels will be compiled again next time", "unstored"
            )
        return answer

    def get_link(self, job: Job) -> Entry | None:
        """None if it is left to the driver, which may link even when the cache is frozen."""
        if job.compiler.missing and not (self.stores.find(job) or self.fetch(job)):
            self.reporter.asked(job, Verdict.COMPILED)  # `warm` may have a linker
            return None
        try:
            entry = self.get(job).entry
        except FrozenMissError:
            run_state.set_flag(run_state.MISSED_WHILE_FROZEN)
            return None
        return None if entry.failed else entry

    def find(self, job: Job) -> Answer | None:
        """Look in the stores, and count a hit."""
        answer = self.stores.find(job)
        return answer and self._counted(job, answer, for_program=False)

    def _counted(self, job: Job, answer: Answer, for_program: bool) -> Answer:
        """The first use of a guess from this very run is the miss that it would have been."""
        usage_log, entry = self.stores.usage_log, answer.entry
        _check_variables(entry)
        if entry.built.speculative and (
            miss := speculative.take(self.stores.own, entry.request_digest)
        ):
            usage_log.speculated(was_used=True)
            if for_program and not self.is_frozen and entry.built.time > self._started:
                usage_log.missed(miss.kind, job.context.client)
                answer = answer._replace(miss=miss)
        usage_log.used(entry, job.context, hit=answer.miss is None and entry.emit != targets.ADDED)
        return answer

    def fetch(self, job: Job, cancel: Cancel | None = None) -> Answer | None:
        """Have the service look in the remote. Its failure is a warning and a miss."""
        try:
            answer = self._ask(job, cancel, goal=Goal.FETCH) if self.has_remote else None
        except (InternalError, NoCompilerError) as error:
            self.warnings.once(f"can't use the remote: {error}", "remote")
            return None
        return answer if answer and answer.freshness else None

    def build(self, job: Job, cancel: Cancel | None = None, **details: Any) -> Answer:
        """Have the service find or compile it. `details` are fields of its order."""
        _require(job.compiler)
        answer = self._ask(job, cancel, **details)
        if answer and not answer.freshness and not _is_first_hand(answer):
            # The service reads a toolkit's headers only once, and they may have been upgraded.
            details |= {"goal": Goal.REBUILD, "precompile": Precompile.NEVER}
            answer = self._ask(job, cancel, **details)
        assert answer is not None
        return answer

    def compile_only(self, job: Job, substitutes: Mapping[str, str], cancel: Cancel) -> Entry:
        """A plain compile that reads `stand_ins` for the user's headers, and is not stored."""
        details = {
            "goal": Goal.COMPILE_ONLY,
            "priority": Priority.BATCH,
            "precompile": Precompile.NEVER,
        }
        return self.build(job, cancel, substitutes=substitutes, **details).entry

    def known_step(self, job: Job, cancel: Cancel) -> Entry | None:
        """Return the entry for a step of a link, if a store or the remote has it. It is no hit."""
        answer = self.find(job) or self.fetch(job, cancel)
        return answer.entry if answer else None

    def try_step(self, job: Job, session: str, cancel: Cancel) -> Entry:
        """Have a worker add inputs to the link that it keeps open for the session."""
        return self.build(job, cancel, goal=Goal.COMPILE_ONLY, session=session).entry

    def _after_miss(self, job: Job, cancel: Cancel | None, session: str) -> Answer:
        if not (self.is_frozen or job.compiler.missing):
            return self.build(job, cancel, speculation=self._speculation(), session=session)
        if answer := self.fetch(job, cancel):
            return answer
        if not self.is_frozen:
            _require(job.compiler)
        from kcache.cache.explain import nearest

        self.stores.usage_log.missed(Reason.FROZEN, job.context.client)
        self.reporter.asked(job, Verdict.UNTRIED)
        miss = nearest.miss(self.stores, job, diffs=True)
        remedy = self.reporter.missed(job, miss, Verdict.UNTRIED)
        raise FrozenMissError(
            f"kcache is frozen, and {job.name} for {job.request.arch} is not in"
            f" {self.stores.own.root}: {nearest.in_words(miss)}\n{remedy}"
        )

    def _ask(self, job: Job, cancel: Cancel | None, **details: Any) -> Answer | None:
        options = self._options._replace(**details)
        patience = 4 * options.remote_timeout if options.remote else 0
        head = {"job": job.to_json(), "order": options._asdict()}
        try:
            reply, payload = self._service.ask(MessageType.GET, head, cancel, patience)
        except StuckError:
            self._options = self._options._replace(remote="")  # its file system may be what hangs
            raise
        if failure := reply["remote_failure"]:
            self.warnings.once(f"{failure}; compiling here instead", "remote")
            self._options = self._options._replace(remote="")
        if not payload:
            return None
        entry, origin = entryfile.decode(payload), Origin(reply["origin"])
        freshness = None if options.goal is Goal.COMPILE_ONLY else self.stores.match(entry, job)
        miss = reply["miss"] and Miss.from_json(reply["miss"])
        answer = Answer(entry, origin, freshness, miss, reply["unstored"])
        if freshness:
            return self._counted(job, answer, options.priority is Priority.PROGRAM)
        _check_variables(entry)
        return answer

    def expect(self, target: str) -> None:
        """Have the service start on a program's recordings, before it asks for anything."""
        options = self._options._replace(speculation=self._speculation())
        self._service.tell(MessageType.EXPECT, {"order": options._asdict(), "target": target})

    def start_if_cold(self) -> None:
        """For a batch that has yet to be read. With no entry anywhere, it will need the service."""
        if self.stores.are_empty():
            self._service.start()

    def start(self, compiler: Compiler) -> None:
        """Have the service load a compiler, while this process gets ready to use it."""
        if not compiler.missing:
            self._service.tell(MessageType.PREPARE, {"compiler": compiler._asdict(), "wait": False})

    def prepare(
        self, compiler: Compiler, targets: Sequence[str] = (), cluster: Cluster | None = None
    ) -> tuple[Features, int]:
        """What a compiler can do, and how many compiles may run at once. Checks the targets."""
        _require(compiler)
        head = {"compiler": compiler._asdict(), "targets": targets, "cluster": cluster}
        patience = _CLUSTER_PATIENCE_SECONDS if cluster else 0
        reply, _ = self._service.ask(MessageType.PREPARE, head, patience=patience)
        return Features(**reply["features"]), reply["slots"]

    def release(self, cluster: Cluster) -> None:
        self._service.tell(MessageType.RELEASE, {"cluster": cluster})

    def leave_service(self) -> None:
        """Compiles that are under way go on, and a later one starts the service again."""
        self._service.leave()

    def close(self) -> None:
        self.leave_service()
        self.stores.usage_log.flush()


def _require(compiler: Compiler) -> None:
    if compiler.missing:
        raise NoCompilerError(compiler.missing)


def _check_variables(entry: Entry) -> None:
    variables.check(entry, tool.named(entry.tool).followed_variables, caller.environments())


def _is_first_hand(answer: Answer) -> bool:
    """Whether it was compiled just now, from nothing but the files as they were."""
    return answer.origin is Origin.COMPILER and not answer.entry.built.pch
