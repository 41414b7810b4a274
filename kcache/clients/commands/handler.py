"""Answer native/client/command.c, which asks from inside each nvcc, gcc or g++ that is started.

A hit takes one call. After a miss, that process runs the command under the tracer, and calls again
with what was seen. So the compiler stays the caller's own child, with its limits and signals.
"""

import os
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import copy_context
from functools import partial
from importlib import import_module
from typing import NamedTuple

from kcache.clients.components import Components
from kcache.clients.fallback import Fallback
from kcache.clients.native.fields import AnswerTag, CallTag, Field, texts
from kcache.inputs.recording import portable
from kcache.ipc import run_state
from kcache.ipc.answer import Answer
from kcache.ipc.connection import Cancel
from kcache.ipc.server import TICK_SECONDS
from kcache.model import entryfile
from kcache.model.entry import Entry, Head, Inputs
from kcache.model.reasons import Bypass, BypassReason, Miss, Verdict
from kcache.model.request import COMMAND, COMMANDS, NO_FOLDER, IncludeContext, Job
from kcache.tools.base import Call
from kcache.tools.command import arguments, compilers, jobs, outputs, recordable, recording, trace
from kcache.tools.command.arguments import Command
from kcache.util import caller, libraries, processes, text
from kcache.util.errors import Cancelled, Cause, Uncacheable
from kcache.util.locks import LockResult


class _Running(NamedTuple):
    """A command that has missed, and is being run."""

    job: Job
    command: Command
    miss: Future[Miss]
    lock: ExitStack


class CommandHandler:
    """Answers all the commands of one `kcache run`, from any number of threads."""

    def __init__(self, components: Components) -> None:
        self.components = components
        self._running: dict[int, _Running] = {}  # by process id
        self._threads = ThreadPoolExecutor(2)

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def free_locks(self) -> None:
        """Free the locks of the commands that were killed, or stopped as by Ctrl-Z."""
        for pid, running in list(self._running.items()):
            if not processes.is_running(pid):
                self._running.pop(pid, None)
                running.lock.close()
            elif processes.is_stopped(pid):
                running.lock.close()

    def answer(self, call: list[Field], cancel: Cancel) -> list[Field]:
        """Return the answer's fields. With none, the command runs untouched."""
        pid, fallback = int(dict(call)[CallTag.COMMAND]), Fallback(self.components, COMMANDS)
        program, words = texts(call, CallTag.FUNCTION)[0], texts(call, CallTag.OPTION)
        if running := self._running.pop(pid, None):
            name = running.job.name
            with running.lock:
                result = fallback.attempt(partial(self._finish, running, call))
        elif words:
            name = f"{arguments.likely_source(words[1:])}@{compilers.family(program)}"
            result = fallback.attempt(partial(self._start, pid, call, cancel))
        else:  # the proxy that saw its start has gone
            run_state.set_flag(run_state.LOST_A_CALL)
            return []
        if not isinstance(result, Bypass):
            return result
        fallback.count(result)
        self.components.reporter.compiled_by_client(COMMANDS, name, result)
        return [(AnswerTag.COUNTED, b"")]

    def _start(self, pid: int, call: list[Field], cancel: Cancel) -> list[Field]:
        if not (found := _job_of(pid, call)):
            return []
        (job, command), resolver = found, self.components.resolver
        answer = resolver.find(job)
        if not answer and self.components.settings.lookup_remote:
            answer = resolver.fetch(job, cancel)
        with ExitStack() as lock:
            if not answer:
                has_waited = self._lock(job, lock, cancel)
                answer = resolver.find(job)
                if has_waited:  # in vain, if this misses, and so would the others that are waiting
                    lock.close()
            if answer:
                return self._hit(job, command, answer)
            path_hash = outputs.path_hash(os.path.realpath(job.context.file))
            given = run_state.without_hook(job.environment or {})
            variables = trace.variables_for(given, libraries.path("command_tracer"), path_hash)
            miss = self._threads.submit(copy_context().run, self._while_it_runs, job)
            self._running[pid] = _Running(job, command, miss, lock.pop_all())
        return [(AnswerTag.VARIABLE, os.fsencode(f"{k}={v}")) for k, v in variables.items()]

    def _while_it_runs(self, job: Job) -> Miss:
        """Explain a miss, and import what `_finish` needs, while the compiler is at work."""
        for module in (
            "tools.command.derivation",
            "inputs.recording.journal",
            "inputs.recording.writer",
        ):
            import_module(f"kcache.{module}")
        return self.components.resolver.explain(job)

    def _lock(self, job: Job, lock: ExitStack, cancel: Cancel) -> bool:
        """Wait a bounded time for another compile of the request. Return whether there was one."""
        store, settings = self.components.stores.own, self.components.settings
        deadline, has_waited = time.monotonic() + settings.timeout, False
        while not settings.frozen and time.monotonic() < deadline:
            patience = TICK_SECONDS if has_waited else 0
            if lock.enter_context(store.lock(job.request.digest, patience)) is not LockResult.BUSY:
                break
            lock.close()
            has_waited = True
            if cancel.is_set:
                raise Cancelled
        return has_waited

    def _hit(self, job: Job, command: Command, answer: Answer) -> list[Field]:
        entry, reporter = answer.entry, self.components.reporter
        fields = list(_hit_fields(job, command, entry))
        if answer.miss or reporter.recordings:
            job = _for_recordings(job._replace(details=entry.details), entry.inputs)
            if answer.miss:  # it was compiled ahead, for this run
                reporter.missed(job, answer.miss, Verdict.COMPILED, entry.built.seconds)
            reporter.requested(job, Verdict.COMPILED, entry.built.seconds, entry.key)
        return fields

    def _finish(self, running: _Running, call: list[Field]) -> list[Field] | Bypass:
        """Store and report a command that has been run after a miss."""
        from kcache.tools.command.derivation import Derivation

        last, miss = dict(call), running.miss.result()
        if CallTag.ENDING not in last:
            return Bypass(BypassReason.OWN_FAILURE, "it could not be run under the tracer")
        status, microseconds, kibibytes = map(int, last[CallTag.ENDING].split())
        if status:
            raise Uncacheable(Cause.FAILED_COMPILE, "the compile has failed")
        printed = (
            b"".join(data for tag, data in call if tag == wanted)
            for wanted in (CallTag.PRINTED, CallTag.PRINTED_ERRORS)
        )
        job = running.job._replace(details={"megabytes": str(kibibytes >> 10)})
        output = Derivation(job, running.command, trace.Trace(last[CallTag.TRACE])).output(*printed)
        assert output.includes
        seconds = round(microseconds / 1e6, 3)
        head = Head.of(job, output.includes, seconds, stdout=output.stdout, stderr=output.stderr)
        inputs = Inputs(job.request, output.includes, output.copies)
        entry = entryfile.create(head, inputs, output.outputs)
        self.components.resolver.keep(_for_recordings(job, inputs), entry, miss)
        return []


def _job_of(pid: int, call: list[Field]) -> tuple[Job, Command] | None:
    """Return a call's job and what it does, or None if it compiles nothing."""
    cwd, (name, *words) = "".join(texts(call, CallTag.FOLDER)), texts(call, CallTag.OPTION)
    program = os.path.join(cwd, texts(call, CallTag.FUNCTION)[0])
    options = arguments.parse(words, is_nvcc := compilers.is_nvcc(program))
    if not (command := arguments.describe(options, is_nvcc, cwd)):
        return None
    if not (cwd and CallTag.STREAMS in dict(call)):
        raise Uncacheable(Cause.OUTPUT, "its folder is gone, or its stdout or stderr is closed")
    with suppress(OSError):
        is_the_program = os.path.samefile(program, f"/proc/{pid}/exe")
        if os.readlink(f"/proc/{pid}/root") != "/" or not is_the_program:
            raise Uncacheable(Cause.COMPILER, "it sees other files than kcache does")
    if os.path.basename(name) != os.path.basename(program):
        raise Uncacheable(Cause.COMPILER, f"{program} is run under the name {name}")
    outputs.check_writable(command, cwd)
    source = jobs.source_text(os.path.join(cwd, command.sources[0]))
    library = f"{COMMAND} {portable.anywhere(program, NO_FOLDER)}"
    context = IncludeContext(cwd=cwd, client=COMMANDS, library=library)
    job = jobs.of(
        Call(compilers.identify(program), "", source, (), "", "", context), options, command
    )
    streams = {recordable.STREAMS: texts(call, CallTag.STREAMS)[0]}
    return job._replace(environment={**caller.environments()[-1], **streams}), command


def _hit_fields(job: Job, command: Command, entry: Entry) -> Iterator[Field]:
    paths = {outputs.DEPFILE: command.depfile, command.emit: command.output}
    for kind, content in outputs.for_job(entry, job).items():
        yield AnswerTag.OUTPUT_PATH, os.fsencode(paths[kind])
        is_linked = kind in ("library", "program")
        is_in_place = kind in outputs.WRITTEN_IN_PLACE
        yield (
            AnswerTag.EXECUTABLE
            if is_linked
            else AnswerTag.REWRITTEN
            if is_in_place
            else AnswerTag.CONTENT,
            content,
        )
    for tag, printed in ((AnswerTag.STDOUT, entry.stdout), (AnswerTag.STDERR, entry.stderr)):
        yield tag, outputs.adapted(text.encode(printed), entry, job)


def _for_recordings(job: Job, inputs: Inputs) -> Job:
    """Return the job as it is recorded. With no tool, a recording names its entry by its key."""
    by_key = job._replace(compiler=job.compiler._replace(tool=""))
    return recording.self_contained(job, inputs) or by_key
