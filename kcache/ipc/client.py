"""Typed calls to the compile service, from a program or a command."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec

from kcache.ipc.answer import Answer
from kcache.ipc.connection import Cancel, Connection, StuckError
from kcache.ipc.messages import (
    Cluster,
    CompileOptions,
    Goal,
    MessageType,
    Priority,
    SpeculationContext,
)
from kcache.ipc.protocol import Head
from kcache.model.entry import Entry
from kcache.model.reasons import Miss, Origin
from kcache.model.request import Compiler, Job
from kcache.settings import Settings
from kcache.store.files import decode
from kcache.tools import variables
from kcache.tools.pch_folder import PchFolder
from kcache.tools.running import Features, Precompile
from kcache.util import blobs
from kcache.util.errors import InternalError, NoCompilerError
from kcache.util.logs import Warnings

_CLUSTER_PATIENCE_SECONDS = 60


class ServiceClient:
    """One process's calls to the service, which is started on demand. Safe under threads and forks.

    `options` holds the user's settings, and goes with each job unless a call gives others.
    """

    def __init__(
        self,
        settings: Settings,
        warnings: Warnings,
        launcher: str,
        started: float,
        on_behalf_of: int,
    ) -> None:
        """The service counts process `on_behalf_of` as its client, or this process if that is 0.

        `launcher` and `started` are the values of the functions in `run_state`.
        """
        # Clients share their answers, so those that trust different keys must not share a service.
        store = "\n".join([settings.dir, *settings.trusted_keys])
        self._connection = Connection(launcher, store, on_behalf_of)
        self._warnings = warnings
        self._has_written = False
        pch_folder = PchFolder.of_user(settings.header_cache_size)
        self.options = CompileOptions(
            settings.dir,
            layers=settings.layers,
            remote=settings.lookup_remote,
            remote_timeout=settings.remote_timeout,
            trusted_keys=settings.trusted_keys,
            timeout=settings.timeout,
            max_size=settings.max_size if settings.auto_prune else None,
            started=started,
            pid=on_behalf_of or os.getpid(),
            precompile=None if settings.pch else Precompile.NEVER,
            pch_folder=pch_folder if pch_folder.folder and pch_folder.limit else None,
        )

    def build(self, job: Job, options: CompileOptions, cancel: Cancel | None = None) -> Answer:
        """Have the service find or compile the job's entry, which may be a compile error.

        The answer is not yet checked against the headers here. Raises NoCompilerError if the job's
        compiler is not installed.
        """
        _require(job.compiler)
        reply = self._get(job, options, cancel)
        assert reply is not None  # only a fetch can come back empty
        return reply

    def fetch(self, job: Job, cancel: Cancel | None = None) -> Answer | None:
        """Have the service copy the job's entry from the remote into the store, and return it.

        Return None if no remote is set, if it has no fresh entry, or, with a warning, if the remote
        or the service fails.
        """
        if not self.options.remote:
            return None
        try:
            return self._get(job, self.options._replace(goal=Goal.FETCH), cancel)
        except (InternalError, NoCompilerError) as error:
            self._warnings.once(f"can't use the remote: {error}", "remote")
            return None

    def compile_only(self, job: Job, substitutes: Mapping[str, str], cancel: Cancel) -> Entry:
        """Compile the job with no PCH, and return the entry without storing it.

        `substitutes` maps the path of a user's header to a file that is read in its place.
        """
        options = self.options._replace(
            goal=Goal.COMPILE_ONLY,
            priority=Priority.BATCH,
            precompile=Precompile.NEVER,
            substitutes=substitutes,
        )
        return self.build(job, options, cancel).entry

    def add_link_inputs(self, job: Job, session: str, cancel: Cancel) -> Entry:
        """Have a worker add the job's inputs to the link that it keeps open for `session`.

        The returned entry is not stored. Its `binary` is only a status: see `LinkRunner._try_step`.
        """
        options = self.options._replace(goal=Goal.COMPILE_ONLY, session=session)
        return self.build(job, options, cancel).entry

    def _get(self, job: Job, options: CompileOptions, cancel: Cancel | None) -> Answer | None:
        """Send a job, and return the service's answer, or None if a fetch found nothing."""
        reply, payload = self._ask(
            MessageType.GET, {"job": msgspec.to_builtins(job)}, options, cancel
        )
        if not payload:
            return None
        variables.check(entry := decode(blobs.of(payload)))
        miss = reply["miss"] and msgspec.convert(reply["miss"], Miss)
        return Answer(entry, Origin(reply["origin"]), miss=miss, unstored=reply["unstored"])

    def fetch_by_key(self, request: str, ending: str, known: Sequence[str]) -> Entry | None:
        """Like `fetch`, for a request's entry whose key has this `ending` and is not `known`."""
        head = {"request": request, "ending": ending, "known": known}
        try:
            payload = self._ask(MessageType.FETCH_BY_KEY, head, self.options, None)[1]
        except InternalError as error:
            self._warnings.once(f"can't use the remote: {error}", "remote")
            return None
        return decode(blobs.of(payload)) if payload else None

    def note_write(self) -> None:
        """Have the service keep the store's size after a write of our own."""
        self._has_written = True
        self._connection.tell(MessageType.WROTE, {"options": self.options})

    def _ask(
        self, message_type: MessageType, head: Head, options: CompileOptions, cancel: Cancel | None
    ) -> tuple[Head, bytes]:
        """Send a message that may involve the remote, and return the reply.

        Once the remote fails or the service hangs, the remote is dropped from `self.options`.
        """
        patience = 4 * options.remote_timeout if options.remote else 0
        head = head | {"options": options}
        try:
            reply, payload = self._connection.ask(message_type, head, cancel, patience)
        except StuckError:
            self.options = self.options._replace(remote="")  # its file system may be what hangs
            raise
        if failure := reply["remote_failure"]:
            self._warnings.once(f"{failure}; compiling here instead", "remote")
            self.options = self.options._replace(remote="")
        return reply, payload

    def expect(self, speculation: SpeculationContext | None, target: str) -> None:
        """Have the service compile a program's recorded kernels for `target`, without waiting."""
        options = self.options._replace(speculation=speculation)
        self._connection.tell(MessageType.EXPECT, {"options": options, "target": target})

    def start(self) -> None:
        """Start the service if none is running, without waiting for it to be ready."""
        self._connection.start()

    def preload_default(self) -> None:
        """Have the service find and load CuPy's NVRTC, and return at once.

        The service does the search too, because that may take a subprocess.
        """
        self._connection.tell_early(MessageType.PREPARE, {"compiler": None, "wait": False})

    def preload(self, compiler: Compiler) -> None:
        """Have the service load a compiler, without waiting for it."""
        if not compiler.missing:
            head = {"compiler": compiler, "wait": False}
            self._connection.tell(MessageType.PREPARE, head)

    def prepare(
        self, compiler: Compiler, targets: Sequence[str] = (), cluster: Cluster | None = None
    ) -> tuple[Features, int]:
        """Have the service load a compiler. Return its features, and how many compiles run at once.

        That number is for `cluster` if given, or else for this machine. Raises NoCompilerError if
        the compiler does not load, and UnknownTargetError if it lacks one of the targets.
        """
        _require(compiler)
        head = {"compiler": compiler, "targets": targets, "cluster": cluster}
        patience = _CLUSTER_PATIENCE_SECONDS if cluster else 0
        reply, _ = self._connection.ask(MessageType.PREPARE, head, patience=patience)
        return Features(*reply["features"]), reply["slots"]

    def release(self, cluster: Cluster) -> None:
        """Tell the service that a batch has finished with its Dask cluster."""
        self._connection.tell(MessageType.RELEASE, {"cluster": cluster})

    def leave(self) -> None:
        """Let the service end, unless others use it. A later compile starts it again."""
        if self._has_written:  # once more, since our leaving may overtake a message with no reply
            self._has_written = False
            with suppress(InternalError):
                self._connection.ask(MessageType.WROTE, {"options": self.options})
        self._connection.leave()


def _require(compiler: Compiler) -> None:
    if compiler.missing:
        raise NoCompilerError(compiler.missing)
