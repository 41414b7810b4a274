"""Workers on a Dask cluster. Entries come back to the service, which checks and stores them."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from kcache.ipc.messages import Cluster, CompileOptions
from kcache.model.client import FindProfile, Profile
from kcache.model.entry import Entry
from kcache.model.request import Compiler, Job
from kcache.service.pool import Check, Pool
from kcache.service.slots import Slots
from kcache.store.files import decode
from kcache.tools.running import Precompile
from kcache.util import blobs
from kcache.util.errors import CompileError, InternalError, KcacheError, NoCompilerError, UsageError
from kcache.util.logs import log

CONNECT_SECONDS = 10

_MOST_SLOTS = 512


class DaskWorkers:
    """One batch's connection to a Dask cluster, for the jobs of one compiler.

    A worker whose compiler or inputs differ from this machine's is excluded, and named in a
    warning.
    """

    def __init__(
        self, cluster: Cluster, compiler: Compiler, local: Pool, find_profile: FindProfile
    ) -> None:
        try:
            import distributed
        except ImportError:
            message = "--scheduler needs the cluster extra: pip install '.[cluster]'"
            raise UsageError(message) from None
        address = cluster.scheduler
        try:
            self._client = distributed.Client(
                address, timeout=CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise KcacheError(f"can't reach the Dask scheduler {address}: {error}") from None
        self._cluster = cluster
        self._local = local
        self._find_profile = find_profile
        self._refused: dict[str, str] = {}  # the reason, by worker address
        self._lock = threading.Lock()
        self._vet_scheduler()
        with suppress(TimeoutError):
            self._client.wait_for_workers(1, timeout=CONNECT_SECONDS)
        self._vet_workers(compiler)
        self.slots = Slots(max(1, min(sum(self._client.nthreads().values()), _MOST_SLOTS)))

    def _vet_scheduler(self) -> None:
        """Raise unless the scheduler can import kcache, since Dask unpacks each task there too."""
        try:
            self._client.run_on_scheduler(lambda: bool(__import__("kcache.service.cluster")))
        except Exception as error:
            self._client.close(timeout=CONNECT_SECONDS)
            raise KcacheError(
                f"the Dask scheduler {self._cluster.scheduler} can't import kcache ({error});"
                " install kcache in its environment, as in the workers'"
            ) from None

    def _vet_workers(self, compiler: Compiler) -> None:
        """Exclude the workers that can't import kcache, or that have another compiler build."""
        find_profile, library = self._find_profile, self._cluster.library

        def identity() -> str:
            found = find_profile(compiler.tool, library).compiler
            return found.missing or found.identity

        module = find_profile.__module__
        imports = self._client.run(lambda: bool(__import__(module)), on_error="return")
        for address, answer in imports.items():
            if answer is not True:
                self._refuse(address, f"it can't import kcache ({answer})")
        able = [address for address, answer in imports.items() if answer is True]
        for address, answer in self._client.run(identity, workers=able, on_error="return").items():
            if answer != compiler.identity:
                self._refuse(address, f"its compiler is not {compiler.identity}, but: {answer}")

    def compile(
        self, job: Job, options: CompileOptions, check: Check, differences: Callable[[Entry], str]
    ) -> Entry:
        """Compile the job on a Dask worker, or locally if it fails there, and return the entry.

        `differences` returns how an entry's inputs differ from this machine's, or "". If they
        differ, the job is sent again, and a worker is excluded the second time. Raises KcacheError
        once no worker is left.
        """
        suspects: set[str] = set()
        while True:
            address, data = self._on_some_worker(job, options, check)
            if data is None:
                # Compile locally: if the kernel is at fault, the log must be about the local files.
                without_pch = options._replace(precompile=Precompile.NEVER)
                entry = self._local.compile(job, without_pch, check)
                if address and not entry.failed:
                    self._refuse(address, f"it can't compile {job.name}; does it see the project?")
                return entry
            entry = decode(blobs.of(data))
            if not (differing := differences(entry)):
                return entry
            if address in suspects:  # the first time, a header may just have been saved meanwhile
                self._refuse(address, f"its inputs differ; here, {differing}")
            suspects.add(address)

    def _on_some_worker(
        self, job: Job, options: CompileOptions, check: Check
    ) -> tuple[str, bytes | None]:
        """Run the job on any usable worker, and return that worker's address and the entry file.

        The file is None if the worker could not compile the job. The result is ("", None) if Dask
        gave up on the job because the workers that ran it kept dying.
        """
        args = (self._find_profile, job, options._replace(miss=None, pch_folder=None))
        limit = 3 * options.timeout
        deadline = time.monotonic() + limit
        try:
            while time.monotonic() < deadline:
                workers = self._usable_workers()
                task = self._client.submit(_compile_on_worker, *args, workers=workers, pure=False)
                # Dask gives a lost worker's task to another, if one of `workers` is left.
                while time.monotonic() < deadline:
                    with suppress(TimeoutError):
                        address, data = task.result(timeout=1)
                        return address, data
                    check()
                    if not self._client.nthreads().keys() & workers:
                        break
                task.cancel()
        except KcacheError:
            raise
        except Exception as error:
            if type(error).__name__ == "KilledWorker":
                return "", None
            raise KcacheError(f"the Dask cluster failed: {error!r}") from None
        raise InternalError(f"{job.name} did not come back from the cluster in {limit:g} s")

    def _usable_workers(self) -> list[str]:
        if workers := [each for each in self._client.nthreads() if each not in self._refused]:
            return workers
        reasons = "".join(f"\n{reason}" for reason in self._refused.values())
        raise KcacheError(f"the cluster has no {'other ' if reasons else ''}worker{reasons}")

    def _refuse(self, address: str, reason: str) -> None:
        with self._lock:
            if address not in self._refused:
                names = self._client.run(
                    lambda dask_worker: dask_worker.name, workers=[address], on_error="ignore"
                )
                name = names.get(address, "")
                self._refused[address] = f"refusing worker {name} ({address}): {reason}"
                log.warning("%s", self._refused[address])

    def close(self) -> None:
        with suppress(Exception):
            session = self._cluster.session
            self._client.run(_end_session, session, on_error="ignore", callback_timeout=5)
        self._client.close(timeout=CONNECT_SECONDS)


# What follows runs on Dask's workers, which keep a pool for each compiler of each batch.
_sessions: dict[tuple[str, ...], tuple[Profile, Pool]] = {}
_sessions_lock = threading.Lock()


def _compile_on_worker(
    find_profile: FindProfile, job: Job, options: CompileOptions
) -> tuple[str, bytes | None]:
    from distributed import get_worker

    assert options.cluster is not None
    key = (options.cluster.session, job.compiler.tool, job.context.library)
    with suppress(CompileError, NoCompilerError, UsageError):
        with _sessions_lock:
            if key not in _sessions:
                profile = find_profile(job.compiler.tool, job.context.library)
                _sessions[key] = profile, Pool(profile.compiler)
        profile, pool = _sessions[key]
        context = job.context if job.request.paths else profile.moved_here(job.context)
        job = job._replace(context=context, compiler=profile.compiler)
        if not (entry := pool.compile(job, options, lambda: None)).failed:
            return get_worker().address, entry.file.read()
    return get_worker().address, None


def _end_session(session: str) -> None:
    for key in [key for key in list(_sessions) if key[0] == session]:
        _sessions.pop(key)[1].close()
