"""Link one job with a loaded nvJitLink. Runs in a worker.

A program adds a link's inputs one call at a time. Each input that the store has no step for comes
here as a job whose `emit` is `added`. The link stays open for the next job of the same session, so
that its PTX is compiled only once.
"""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from kcache.model import targets
from kcache.model.entry import SOURCE, Includes
from kcache.model.request import Compiler, Job, Request
from kcache.tools import library_identity
from kcache.tools.includes import conditions
from kcache.tools.includes.derivation import LookupRecorder
from kcache.tools.includes.replay import NOWHERE, Replay
from kcache.tools.includes.trace import Trace
from kcache.tools.nvjitlink import chain, inputs
from kcache.tools.nvjitlink.library import LinkFailed, LinkHandle
from kcache.tools.observed_library import ObservedLibrary, captured
from kcache.tools.running import Features, RunOptions, ToolOutput
from kcache.util import text
from kcache.util.errors import InternalError

_TRANSIENT_ERROR = re.compile(r"(?i)out of memory|memory allocation fail|bad_alloc|thread ?pool")
_MOST_OPEN_LINKS = 8

_Input = tuple[str, str | None, bytes]  # its kind, its name and its bytes


@dataclass
class _OpenLink:
    """A link in progress, with the inputs that have been added so far."""

    link: LinkHandle
    chain: str = ""
    steps: list[str] = field(default_factory=list)  # chains from the first PTX on, while silent
    is_silent: bool = True  # nvJitLink has printed nothing from the first PTX on
    seconds: float = 0

    def add(self, given: list[_Input]) -> None:
        for each in given:
            with captured(1) as stdout, captured(2) as stderr:
                self.link.add(*each)
                printed = stdout() + stderr()
            self.chain = chain.extended(self.chain, [each])
            if self.steps or each[0] == "ptx":
                self.is_silent = self.is_silent and not printed
                if self.is_silent:
                    self.steps.append(self.chain)


class LinkRunner:
    """Runs links. nvJitLink gets each file as data, so that what is linked is what is hashed."""

    features = Features([], tracks_includes=True, has_pch=False)

    def __init__(self, compiler: Compiler, scratch: str) -> None:
        self._library = ObservedLibrary(compiler, scratch)
        self._major_version = library_identity.release(compiler.identity)[0]
        self._open: dict[str, _OpenLink] = {}  # by session, least recently used first

    def run(self, job: Job, run_options: RunOptions) -> ToolOutput:
        trace = Trace(job.context, run_options.substitutes)
        replay = Replay(job.context, trace.snapshot)
        given = list(_contents(job, replay, trace))
        if job.request.emit == targets.ADDED:
            outputs = {targets.ADDED: self._try_step(job.request, given, run_options.session)}
            output = ToolOutput(outputs, Includes())
        else:
            output = self._link(job, given, run_options.session)
        recorder = LookupRecorder(trace, job.request, replay)
        for each in inputs.read(job.request.source):
            if each.is_file and each.name:
                recorder.ask("search", SOURCE, each.name)
        recorder.follow()
        includes, copies = recorder.finish()
        has_files = job.context.is_native and job.context.search
        if has_files and (output.log or output.stdout or output.stderr):
            includes = conditions.added(includes, [f"{conditions.SHOWN}files"], job.context)
        unset = self._library.unset_variables()
        return output._replace(includes=includes, copies=copies, unset_variables=unset)

    def _resumed(self, session: str, chain_so_far: str) -> _OpenLink | None:
        """Remove the session's open link from `_open`, and return it if its chain is this one.

        Otherwise destroy the link, if there is one, and return None.
        """
        found = self._open.pop(session, None)
        if found and found.chain != chain_so_far:
            found.link.destroy()
            return None
        return found

    def _new(self) -> _OpenLink:
        return _OpenLink(LinkHandle(self._library.functions, self._major_version))

    def _try_step(self, request: Request, given: list[_Input], session: str) -> bytes:
        """Add inputs to the session's link, and return whether nvJitLink took them silently.

        SILENT means no error, and nothing printed from the first PTX on; else it is NOT_SILENT.
        NOT_OPEN means that this worker lacks the link with the earlier inputs, whose chain is the
        request's only path.
        """
        started, chain_so_far = time.process_time(), "".join(request.paths)
        resumed = self._resumed(session, chain_so_far)
        if not resumed and chain_so_far and given:
            return chain.NOT_OPEN
        work = resumed or self._new()
        try:
            if not resumed:
                work.link.create(_options(request))
            work.add(given)
        except LinkFailed:
            work.is_silent = False
        if not (work.is_silent and session):
            work.link.destroy()
            return chain.SILENT if work.is_silent else chain.NOT_SILENT
        work.seconds += time.process_time() - started
        self._open[session] = work
        for oldest in list(self._open)[:-_MOST_OPEN_LINKS]:
            self._open.pop(oldest).link.destroy()
        return chain.SILENT

    def _link(self, job: Job, given: list[_Input], session: str) -> ToolOutput:
        resumed = self._resumed(session, chain.extended("", given))
        work, failure, printed = resumed or self._new(), "", ("", "")
        try:
            if not resumed:
                work.link.create(_options(job.request))
                work.add(given)
            with captured(1) as stdout, captured(2) as stderr:
                work.link.complete()
                printed = stdout(), stderr()
        except LinkFailed as error:
            failure = str(error)
        outputs = work.link.outputs()
        work.link.destroy()
        logs = outputs.get("error log", b"") + outputs.get("info log", b"")
        log = text.decode(logs).replace("\0", "")
        if not failure and job.request.emit not in outputs:
            failure = f"nvJitLink made no {job.request.emit}"
        if failure and _TRANSIENT_ERROR.search(log):
            raise InternalError(f"{job.name} failed to link", log)
        if work.steps:
            outputs[chain.STEPS] = "\n".join(work.steps).encode()
        output = ToolOutput({} if failure else outputs, None, log=log or failure)
        return output._replace(stdout=printed[0], stderr=printed[1], earlier_seconds=work.seconds)


def _options(request: Request) -> list[str]:
    return [*request.options, f"-arch={request.arch.replace('compute_', 'sm_')}"]


def _contents(job: Job, replay: Replay, trace: Trace) -> Iterator[_Input]:
    """Yield each input's kind, name and bytes. Raise InternalError if a file can't be read.

    Files are read through `trace`, so that the entry depends on them as on headers.
    """
    binaries = dict(job.request.binaries)
    for number, (kind, name, is_file) in enumerate(inputs.read(job.request.source)):
        if not is_file:
            yield kind, name, binaries.get(str(number), b"")
            continue
        path = replay.find("search", NOWHERE, name or "").path
        trace.read.add(path)
        if not (file := trace.files.get(path)) or trace.problem():
            raise InternalError(f"{job.name} failed to link", f"can't read {name}")
        yield kind, job.context.spelled(path) if job.context.is_native else name, file.raw
