"""Report what became of each request: to the counts, recordings, the journal and `kcache run`.

Recordings and the journal are imported on demand, since a plain hit needs neither.
"""

import os
import shlex
from contextlib import suppress
from typing import TYPE_CHECKING

from kcache.cache.lookup import Stores
from kcache.ipc import run_state
from kcache.ipc.answer import Answer
from kcache.model import targets
from kcache.model.client import Registry
from kcache.model.entry import Entry, key_ending
from kcache.model.reasons import Bypass, Miss, Origin, Reason, Requester, Verdict
from kcache.model.request import COMMANDS, DEFAULT_CLIENT, FOLDER, Job
from kcache.settings import Settings
from kcache.util import caller
from kcache.util.errors import KcacheError, Uncacheable
from kcache.util.logs import Warnings, log

if TYPE_CHECKING:
    from kcache.inputs.recording.schema import Record
    from kcache.inputs.recording.writer import Recorder

_AUDIT = "`kcache run --audit -- COMMAND`"


class Reporter:
    """Reports one process's hits, misses and bypasses. A failed write never fails a compile."""

    def __init__(
        self, stores: Stores, clients: Registry, warnings: Warnings, settings: Settings
    ) -> None:
        self.warnings = warnings
        self._store, self._usage_log = stores.own, stores.usage_log
        self._clients = clients
        self._stores, self._settings, self._is_frozen = stores, settings, settings.frozen
        self._run_started = run_state.started()
        self._recorders: dict[str, Recorder] = {}  # by path

    def record_into(self, path: str) -> None:
        """Add every later request to the recording at `path`."""
        from kcache.cache.opened_files import OpenedFiles
        from kcache.inputs.recording.writer import Recorder

        recorder = Recorder(path, self._clients, OpenedFiles().holding)
        self._recorders = {path: recorder} | self._recorders

    @property
    def recordings(self) -> list[str]:
        """The paths of the recordings that are being made."""
        return list(self._recorders)

    def client_started(self) -> None:
        """Tell `kcache run` that this process's compiles go through kcache."""
        run_state.set_flag(run_state.USED_KCACHE)

    def used(self, job: Job, answer: Answer, requester: Requester, spent: float = 0) -> Answer:
        """Log a use of the answer's entry, and return the answer.

        The use counts as a hit unless the answer has a `miss`, the entry is only a link step, or
        `warm` asks. A hit saves the entry's compile time, less the seconds `spent` on getting it.

        If this run compiled the entry speculatively and is not frozen, a program's first use counts
        as a miss, and the returned answer has `miss` set. So statistics match a run without
        look-ahead.
        """
        entry, usage_log = answer.entry, self._usage_log
        request, by_a_program = entry.request_digest, requester is Requester.PROGRAM
        if entry.built.speculative and (miss := self._take_note(request)):
            usage_log.speculated(was_used=True)
            if by_a_program and not self._is_frozen and entry.built.time > self._run_started:
                usage_log.missed(miss.kind, job.context.client)
                answer = answer._replace(miss=miss)
        if entry.has_data:
            run_state.add_event("data", client=job.context.client)
        is_hit = not (answer.miss or entry.emit == targets.ADDED or requester is Requester.WARM)
        saved = max(0, entry.built.seconds - spent)
        usage_log.used(entry, job.context, answer.origin if is_hit else None, saved, by_a_program)
        if is_hit:
            run_state.add_event(
                "hit", client=job.context.client, origin=answer.origin, seconds=saved
            )
        return answer

    def _take_note(self, request: str) -> Miss | None:
        from kcache.store import speculative

        return speculative.take_note(self._store, request)

    def compiled_again(self, seconds: float) -> None:
        """Subtract `seconds` from the time saved, since the compiler had to run despite a hit."""
        self._usage_log.compiled_again(seconds)
        run_state.add_event("lost", seconds=seconds)

    def requested(self, job: Job, verdict: Verdict, seconds: float = 0, key: str = "") -> None:
        """Add the job, with its compile's verdict and time, to each recording that is being made.

        A job that no tool can build is recorded by the `key` of its entry.

        On an error, warn and flag it so that `kcache run` fails at the end. A job that recordings
        can't hold fails the run only under `--strict`.
        """
        for path, recorder in self._recorders.items():
            try:
                recorder.add(job, verdict, seconds, key)
            except Uncacheable as error:
                self._left_out_of_the_recording(job.name, str(error))
            except (KcacheError, OSError, ValueError) as error:
                self.warnings.once(f"{job.name} is not recorded: {error}", topic=path)
                run_state.set_flag(run_state.LOST_A_RECORD)

    def hit_in_own_folder(self, client: str) -> None:
        """Count a hit in a framework's own cache folder."""
        self._usage_log.hit_in_own_folder(client)
        run_state.add_event("hit", client=client, origin=Origin.FRAMEWORK, seconds=0)

    def left_to_client(self, job: Job, miss: Miss) -> None:
        """Log, count and journal the miss of a job that its client makes. While frozen, warn."""
        client, request = job.context.client, job.request
        subject = f"{job.name} [{client} {request.emit}]"
        log.info("%s: compiling for %s: %s", subject, request.arch, miss.explanation)
        self._usage_log.missed(Reason.FROZEN if self._is_frozen else miss.kind, client)
        self.missed(job, miss, Verdict.COMPILED)
        if self._is_frozen:
            self.warn_of_frozen_miss(job.name, "the compiler" if client == COMMANDS else client)

    def missed_in_a_folder(self, name: str, miss: Miss) -> None:
        """Count and journal that a library has added to a folder that was restored."""
        self._usage_log.missed(Reason.FROZEN if self._is_frozen else miss.kind, FOLDER)
        self._tell_the_run(name, FOLDER, miss)
        with suppress(Exception):
            self._add_to_journal(_sourceless(name, FOLDER), miss)

    def made(self, job: Job, entry: Entry) -> None:
        """Note the time that a client took for an entry after its miss, and record the entry."""
        self._usage_log.used(entry, entry.built.context, None)
        self._usage_log.compiled(entry.built.seconds)
        run_state.add_event("compiled", seconds=entry.built.seconds)
        if entry.has_data:
            run_state.add_event("data", client=job.context.client)
        self.requested(job, Verdict.COMPILED, entry.built.seconds, entry.key)

    def warn_of_frozen_miss(self, name: str, client: str) -> None:
        """Warn, once for each framework, that it compiles although the cache is frozen."""
        problem = f"kcache is frozen, and {name} is not in {self._store.root}"
        self.warnings.once(f"{problem}; {client} makes it by itself", client)

    def _left_out_of_the_recording(self, kernel: str, why: str, topic: str = "") -> None:
        self.warnings.once(f"{kernel} is not recorded: {why}", topic)
        run_state.set_flag(run_state.LEFT_OUT_A_RECORD)

    def bypassed(self, client: str, bypass: Bypass) -> None:
        """Count a kernel that kcache does not serve, even if its client has it cached."""
        self._usage_log.bypassed(bypass.reason, client, bypass.cause)
        run_state.add_event("bypass", client=_as_counted(client))

    def compiled_by_client(self, client: str, kernel: str, bypass: Bypass) -> None:
        """Report to the journal and `kcache run` that a client needs to compile a kernel itself.

        If recording and not frozen, warn that the recording lacks the kernel. A command is exempt,
        since build tools run some only to see whether they fail, and so is a client whose folder is
        recorded.
        """
        cause = f"{client} compiles it by itself ({bypass.reason})"
        detail = f": {bypass.detail}" if bypass.detail else ""
        miss = Miss(Reason.BYPASS, f"left to {client}{detail}", cause=cause)
        self._tell_the_run(kernel, _as_counted(client), miss)
        with suppress(Exception):
            self._add_to_journal(_sourceless(kernel, _as_counted(client)), miss)
        is_exempt = client == COMMANDS or client in run_state.paths_in(run_state.FOLDERS)
        if self._recorders and not (self._is_frozen or is_exempt):
            self._left_out_of_the_recording(kernel, cause + detail, topic=cause + detail)

    def missed_while_frozen(self, job: Job, miss: Miss) -> str:
        """Count, record and journal a miss while compiling is forbidden. Return how to build it."""
        self._usage_log.missed(Reason.FROZEN, job.context.client)
        self.requested(job, Verdict.UNTRIED)
        return self.missed(job, miss, Verdict.UNTRIED)

    def missed(self, job: Job, miss: Miss, verdict: Verdict, seconds: float = 0) -> str:
        """Report a miss to the journal and `kcache run`, and return advice on how to build it.

        This does not count the miss. The service does when it compiles, so that a miss that several
        ranks share is counted once. `seconds` is how long the compile took.
        """
        self._tell_the_run(job.name, job.context.client, miss, seconds)
        if not self._recorders and job.context.client != COMMANDS:  # whose stderr is the compiler's
            self.warn_of_an_unasked_registry()
        with suppress(Exception):
            from kcache.inputs.recording import journal, writer

            obstacle = writer.why_unrecordable(job)
            if _record_size(job) > journal.MAX_SOURCE_BYTES:
                obstacle = "its source is too long for the journal"
            unbuildable = _sourceless(job.name, job.context.client)
            record = unbuildable if obstacle else self._record(job, verdict)
            is_for_a_gpu = job.request.arch.startswith(("sm_", "compute_"))
            path = self._add_to_journal(record, miss, job.request.arch if is_for_a_gpu else "")
            if obstacle:
                return f"`kcache warm` can't build it, since {obstacle}. To store it, run {_AUDIT}."
            return f"{self._remedy(path)}\nTo find and build all misses in one run: {_AUDIT}"
        return self._remedy("")

    def warn_of_an_unasked_registry(self) -> None:
        """After a miss, warn once if the remote is a registry, and no release has been pulled."""
        if self._settings.has_a_registry:
            from kcache.store import pins

            with suppress(KcacheError, OSError):
                if not any(map(pins.read_all, self._stores)):
                    problem = f"a lookup never asks the registry {self._settings.remote}"
                    self.warnings.once(f"{problem}; `kcache pull NAME` fetches a release")

    def _tell_the_run(self, name: str, client: str, miss: Miss, seconds: float = 0) -> None:
        """Add a miss to the run's log, and warn if a layer should have prevented it."""
        if miss.layer and miss.kind not in (Reason.DAMAGED, Reason.UNTRUSTED):  # as the lookup has
            self.warnings.once(miss.layer, "layer")
        run_state.add_event(
            "miss",
            name=name,
            client=client,
            reason=miss.explanation,
            seconds=seconds,
            frozen=self._is_frozen,
            layer=miss.layer,
            bypass=miss.kind is Reason.BYPASS,
        )

    def _record(self, job: Job, verdict: Verdict) -> "Record":
        from kcache.inputs.recording import portable
        from kcache.inputs.recording.writer import RecordWriter

        home = "/"
        with suppress(OSError):
            home = caller.cwd()
        any_variant = key_ending(job.request.digest, job.conditions).zfill(64)
        record = RecordWriter(self._clients.profile, home, None).record(job, verdict, any_variant)
        if portable.relative_paths(record):
            record["home"] = home
        return record

    def _add_to_journal(self, record: "Record", miss: Miss, target: str = "") -> str:
        from kcache.inputs.recording import journal

        details = journal.miss_fields(miss, target, os.environ.get(run_state.AUDIT, ""))
        details["cupy"] = self._clients[DEFAULT_CLIENT].version
        return journal.Journal(self._store).add(details | record)

    def _remedy(self, journal: str) -> str:
        store = f"--cache-dir {shlex.quote(self._store.root)}"
        if journal.startswith(f"{self._store.shared}/"):
            return f"The miss is kept in {journal}. To build it: `kcache warm --misses {store}`"
        if journal:
            return (
                f"The store can't be written, so the miss is kept in {journal}. To build it, where"
                f" the store can be written: `kcache warm {shlex.quote(journal)} {store}`"
            )
        return "There is no place to keep the miss. Record the program on such data, and warm that."


def _as_counted(client: str) -> str:
    """Return a client's name as statistics and `--allow` spell it. Messages write CuPy."""
    return DEFAULT_CLIENT if client.lower() == DEFAULT_CLIENT else client


def _sourceless(name: str, client: str) -> "Record":
    """Return the journal's record of a kernel that `warm` can't build."""
    return {"name": name} if client == DEFAULT_CLIENT else {"name": name, "client": client}


def _record_size(job: Job) -> int:
    """Estimate the job's bytes in the journal: its source, plus a link's inputs."""
    parts = {name: _record_size(part) for name, part, _ in job.parts}
    inputs = (parts.get(name, len(data)) for name, data in job.request.binaries)
    return len(job.request.source) + sum(inputs) + sum(map(len, job.generated.values()))
