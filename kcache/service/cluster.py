"""A warm's executor that compiles on a Dask cluster. Entries come back, and are stored here."""

import logging
import os
import threading
import time
from contextlib import suppress
from typing import Any

from kcache.clients.cupy import installation as toolchain
from kcache.engine import explain
from kcache.engine.engine import Pipeline
from kcache.model import entryfile
from kcache.model.entry import Entry
from kcache.model.request import Job
from kcache.service.pool import Pool
from kcache.support.errors import CompileError, KcacheError, NoCompilerError, UsageError

log = logging.getLogger("kcache")

_CONNECT_SECONDS = 10
_MOST_SLOTS = 512


class Cluster:
    def __init__(self, pipeline: Pipeline, scheduler: str, slots: int | None) -> None:
        try:
            import distributed
        except ImportError:
            raise UsageError(
                "--scheduler needs the cluster extra: pip install '.[cluster]'"
            ) from None
        try:
            self._client = distributed.Client(
                scheduler, timeout=_CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise KcacheError(f"can't reach the Dask scheduler {scheduler}: {error}") from None
        self._check_scheduler(scheduler)
        self._pipeline = pipeline
        self._local = pipeline.new_pool()
        self._session = os.urandom(8).hex()
        self._refused: dict[str, str] = {}  # why, by address
        self._lock = threading.Lock()
        with suppress(TimeoutError):
            self._client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        self._vet_workers()
        self.slots = slots or max(1, min(sum(self._client.nthreads().values()), _MOST_SLOTS))

    def _check_scheduler(self, address: str) -> None:
        """Dask unpacks each task on the scheduler too, which therefore has to import kcache."""
        try:
            self._client.run_on_scheduler(lambda: __import__("kcache.service.cluster") and None)
        except Exception as error:
            self._client.close(timeout=_CONNECT_SECONDS)
            raise KcacheError(
                f"the Dask scheduler {address} can't import kcache ({error});"
                " install kcache in its environment, as in the workers'"
            ) from None

    def _vet_workers(self) -> None:
        compiler = self._pipeline.toolchain.compiler
        for address, answer in self._client.run(_compiler_of_worker, on_error="return").items():
            if str(answer).startswith(("ModuleNotFoundError", "No module named")):
                self._refuse(address, f"it can't import kcache ({answer})")
            elif answer != compiler:
                self._refuse(address, f"its compiler is not {compiler}, but: {answer}")

    def check_target(self, target: str) -> None:
        self._local.check_target(target)

    def compile(self, job: Job, precompile: bool = False) -> Entry:
        pipeline = self._pipeline
        suspects: set[str] = set()
        while True:
            address, data = self._on_some_worker(job, precompile)
            if data is None:
                # If the kernel is at fault this raises, with a log about the files that are here.
                entry = self._local.compile(job)
                if address:
                    self._refuse(address, f"it can't compile {job.name}; does it see the project?")
                return entry
            entry = entryfile.decode(data)
            if pipeline.match(entry, job):
                return entry
            if address not in suspects:  # a header may just have been saved meanwhile
                suspects.add(address)
                continue
            differing = explain.reason(
                explain.changes(entry, job, pipeline.toolchain.compiler, pipeline.checker)
            )
            self._refuse(address, f"its inputs differ; here, {differing}")

    def _on_some_worker(self, job: Job, precompile: bool) -> tuple[str, bytes | None]:
        timeout = self._pipeline.settings.timeout
        deadline = time.monotonic() + 3 * timeout
        try:
            while time.monotonic() < deadline:
                workers = self._usable_workers()
                arguments = (self._session, job.to_json(), precompile, timeout)
                task = self._client.submit(
                    _compile_on_worker, *arguments, workers=workers, pure=False
                )
                # Dask gives a lost worker's task to another, if one of `workers` is left.
                while time.monotonic() < deadline:
                    with suppress(TimeoutError):
                        address, data = task.result(timeout=2)
                        return address, data
                    if not self._client.nthreads().keys() & workers:
                        break
                task.cancel()
        except KcacheError:
            raise
        except Exception as error:
            if type(error).__name__ == "KilledWorker":
                return "", None
            raise KcacheError(f"the Dask cluster failed: {error!r}") from None
        raise CompileError(f"{job.name} did not come back from the cluster in {3 * timeout:g} s")

    def _usable_workers(self) -> list[str]:
        if workers := [
            address for address in self._client.nthreads() if address not in self._refused
        ]:
            return workers
        reasons = "".join(f"\n{reason}" for reason in self._refused.values())
        raise KcacheError(f"the cluster has no {'other ' if reasons else ''}worker{reasons}")

    def _refuse(self, address: str, reason: str) -> None:
        with self._lock:
            if address not in self._refused:
                names = self._client.run(
                    lambda dask_worker: dask_worker.name, workers=[address], on_error="ignore"
                )
                self._refused[address] = (
                    f"refusing worker {names.get(address, '')} ({address}): {reason}"
                )
                log.warning("%s", self._refused[address])

    def close(self) -> None:
        self._local.close()
        with suppress(Exception):
            self._client.run(_end_session, self._session, on_error="ignore", callback_timeout=5)
        self._client.close(timeout=_CONNECT_SECONDS)


# What follows runs on Dask's workers, which keep a pool for each warm that is using them.
_pools: dict[str, Pool] = {}
_pools_lock = threading.Lock()


def _compiler_of_worker() -> str:
    return toolchain.find().compiler


def _compile_on_worker(
    session: str, fields: dict[str, Any], precompile: bool, timeout: float
) -> tuple[str, bytes | None]:
    from distributed import get_worker

    job, worker = Job.from_json(fields), get_worker()
    with suppress(CompileError, NoCompilerError, UsageError):
        with _pools_lock:
            if session not in _pools:
                _pools[session] = Pool(toolchain.find(), timeout, worker.state.nthreads)
        pool = _pools[session]
        if not job.request.paths:
            job = job._replace(site=pool.toolchain.moved_here(job.site))
        return worker.address, pool.compile(job, precompile).file
    return worker.address, None


def _end_session(session: str) -> None:
    if pool := _pools.pop(session, None):
        pool.close()
