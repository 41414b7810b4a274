"""The public Python interface: `Cache`, and the functions that use the default cache."""

from __future__ import annotations

import atexit
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

import kcache
from kcache import settings
from kcache.clients.components import Components
from kcache.model import targets
from kcache.model.reasons import Status
from kcache.util import logs
from kcache.util.cached import cached
from kcache.util.errors import UsageError

if TYPE_CHECKING:  # imported on demand, so that a program loads only the modules it uses
    from concurrent.futures import Future

    from kcache.cache.batch import Batch
    from kcache.cache.outcome import Outcome, Progress
    from kcache.clients.library.leases import Lease
    from kcache.clients.library.loader import Loader
    from kcache.clients.library.module import Module
    from kcache.inputs.kernel import Define, Kernel, PathLike
    from kcache.inputs.recording.reader import RecordedArtifact
    from kcache.inputs.sources import Source
    from kcache.store.files import Address


class Cache:
    """A store, with the layers and the remote behind it. Safe to share among threads.

    An argument that is None comes from the environment, the config file or the default.
    """

    def __init__(
        self,
        directory: PathLike | None = None,
        *,
        layers: Sequence[PathLike] | None = None,
        remote: str | None = None,
        frozen: bool | None = None,
        timeout: float | str | None = None,
        pch: bool | None = None,
        trusted_keys: Sequence[PathLike] | None = None,
    ) -> None:
        chosen = settings.load(
            dir=directory,
            layers=layers,
            remote=remote,
            frozen=frozen,
            timeout=timeout,
            pch=pch,
            trusted_keys=trusted_keys,
        )
        self._components = Components(chosen)
        weakref.finalize(self, self._components.leave)

    @property
    def directory(self) -> str:
        return self._components.settings.dir

    def build(
        self,
        *kernels: Kernel | PathLike,
        arch: str | Sequence[str] = (),
        jobs: int | None = None,
        progress: Progress | None = None,
    ) -> list[Outcome]:
        """Compile kernels or files, unless cached. Return an `Outcome` per kernel and target.

        A compile error is a failed outcome, and is not raised. A failure to store a kernel is only
        a warning. `jobs` is how many to compile at once.
        """
        if self._components.stores.are_empty():
            self._components.service.start()  # the service starts while the files are read
        described = [k if isinstance(k, kcache.Kernel) else kcache.Kernel(k) for k in kernels]
        return self._batch(described, arch, (), None, progress).run(_checked_jobs(jobs))

    def warm(
        self,
        *sources: Kernel | PathLike,
        arch: str | Sequence[str] = (),
        include: Sequence[PathLike] = (),
        jobs: int | None = None,
        check: bool = False,
        pin: str | None = None,
        scheduler: str | None = None,
        progress: Progress | None = None,
        misses: bool = False,
        from_store: str | bool = False,
        used_within: float | str | None = None,
        strict: bool = False,
    ) -> list[Outcome]:
        """Build and store `Kernel`s, manifests and recordings, as `kcache warm` does.

        Return an `Outcome` per kernel and target. Unlike in `build`, a kernel that can't be stored
        counts as failed. With `check`, compile nothing, and report what is missing or stale.
        """
        components, stores = self._components, self._components.stores
        if not check and stores.are_empty():
            components.service.start()  # the service starts while the files are read
        from kcache.inputs.recording.journal import Journal
        from kcache.ipc.messages import Cluster
        from kcache.store import pins

        if pin is not None:
            pins.check_name(pin)
            if check:
                raise UsageError("a check changes nothing, so it can't pin")
        all_sources: list[Source] = [*sources, Journal(stores.own)] if misses else [*sources]
        deployment = logs.DeploymentWarnings(strict)
        if from_store is not False:
            from kcache.admin.from_store import specs

            pattern = None if from_store is True else from_store
            find_profile = components.current_profile
            all_sources += specs(stores, find_profile, pattern, used_within, deployment)
        elif used_within is not None:
            raise UsageError("--used-within chooses among the store's entries; add --from-store")
        artifacts: list[RecordedArtifact] = []
        batch = self._batch(all_sources or ["."], arch, include, deployment, progress, artifacts)
        if artifacts:
            found = self._artifacts(artifacts, arch, deployment, check, strict or pin is not None)
            batch.include(*found)
        cluster = Cluster(scheduler, os.urandom(8).hex()) if scheduler else None
        outcomes = batch.check() if check else batch.run(_checked_jobs(jobs), cluster, pin)
        if pin is None and any(each.status is not Status.CACHED for each in outcomes):
            components.reporter.warn_of_an_unasked_registry()
        return outcomes

    def _batch(
        self,
        sources: Sequence[Source],
        arch: str | Sequence[str],
        include: Sequence[PathLike],
        deployment: logs.DeploymentWarnings | None,
        progress: Progress | None,
        artifacts: list[RecordedArtifact] | None = None,
    ) -> Batch:
        from kcache.cache.batch import Batch
        from kcache.inputs.sources import items, with_extras

        components, find_profile = self._components, self._components.current_profile
        found = items(
            components.settings, find_profile, sources, arch, include, deployment, artifacts
        )
        found = with_extras(found, find_profile) if deployment else found
        return Batch(
            components.stores, components.resolver, components.service, found, deployment, progress
        )

    def _artifacts(
        self,
        records: Sequence[RecordedArtifact],
        arch: str | Sequence[str],
        deployment: logs.DeploymentWarnings,
        check: bool,
        needs_all: bool,
    ) -> tuple[list[Outcome], list[Address]]:
        """Look up the recorded artifacts. Unless all are needed, a missing one only warns."""
        from kcache.cache import recorded_keys
        from kcache.inputs.sources import resolved

        components = self._components
        wanted = resolved(targets.parse(arch) or components.settings.arch)
        stores, resolver = components.stores, components.resolver
        found, hits = recorded_keys.outcomes(stores, resolver, records, wanted, deployment, check)
        if check or needs_all:
            return found, hits
        recorded_keys.warn_of_missing([each for each in found if not each.stored], deployment)
        return [each for each in found if each.stored], hits

    def load(
        self,
        source: PathLike,
        *,
        defines: Mapping[str, Define] | None = None,
        include: Sequence[PathLike] = (),
        options: Sequence[str] = (),
        name_expressions: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
        name: str | None = None,
        cupy_defaults: bool = True,
        device: Any = None,
        backend: str = "nvrtc",
    ) -> Module:
        """Load a file, CUDA source text or PTX as a module, on `device` or the current device.

        Source that is not cached is compiled first, and raises CompileError if that fails.
        """
        kernel = kcache.Kernel(
            source,
            name=name,
            defines=defines or {},
            include=include or (),
            options=options or (),
            name_expressions=name_expressions or (),
            headers=headers or {},
            cupy_defaults=cupy_defaults,
            backend=backend,
        )
        return self._loader.load(kernel, device, os.getcwd())

    def submit(self, source: PathLike, *, device: Any = None, **arguments: Any) -> Future[Module]:
        """Start a `load` in the background, with the same arguments, and return its future."""
        given = {name: value for name, value in arguments.items() if value is not None}
        future = self._loader.submit(kcache.Kernel(source, **given), device, os.getcwd())
        # The callback keeps this cache, and so the service, alive until the load is done.
        future.add_done_callback(lambda _: self)
        return future

    @cached
    def _loader(self) -> Loader:
        from kcache.clients.library.loader import Loader

        return Loader(self._components)

    def install(self, record: PathLike | None = None) -> None:
        """Send the later compiles of CuPy, Triton, torch.compile and JAX through this cache.

        If `record` is a path, also add this cache's later requests to the recording there.
        """
        from kcache.clients import installation

        if record is not None:
            from kcache.cache import opened_files
            from kcache.inputs.recording.update import Update

            opened_files.watch()
            atexit.register(Update(path := os.path.abspath(record)).finish_at_exit)
            self._components.reporter.record_into(path)
        installation.install(self._components)
        _live_caches["installed"] = self

    def close(self) -> None:
        """Disconnect from the compile service and save the statistics. The cache stays usable."""
        self._components.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"kcache.Cache({self.directory!r})"


# Keeps the default cache, and the cache that is installed, from being garbage-collected.
_live_caches: dict[str, Cache] = {}


def _default_cache() -> Cache:
    return _live_caches.get("default") or _live_caches.setdefault("default", Cache())


def _checked_jobs(jobs: int | None) -> int | None:
    if jobs is not None and jobs < 1:
        raise UsageError(f"jobs must be at least 1, not {jobs}")
    return jobs


def load(source: PathLike, **arguments: Any) -> Module:
    """Call `Cache.load` on the default cache."""
    return _default_cache().load(source, **arguments)


def install(record: PathLike | None = None) -> None:
    """Call `Cache.install` on the default cache."""
    _default_cache().install(record)


def lease(
    device: Any = None, *, exclusive: bool = False, limit: int | None = None, timeout: float = 600
) -> AbstractContextManager[Lease]:
    """Return a context manager that makes a device and a pooled stream current for this thread.

    Entering waits until this process holds fewer than `limit` leases on the device, or with
    `exclusive` none, and raises KcacheError after `timeout` seconds. Leaving synchronizes the
    stream.
    """
    from kcache.clients.library import leases
    from kcache.clients.library.device import number

    if limit is None:
        limit = _default_cache()._components.settings.max_leases
    return leases.lease(number(device), limit, exclusive, timeout)
