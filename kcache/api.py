"""`Cache`, and the functions that use the default one."""

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

from kcache.engine.engine import Pipeline
from kcache.inputs.kernel import Define, Kernel, PathLike
from kcache.launch import supervisor as launch
from kcache.support import logs, settings
from kcache.support.errors import UsageError

if TYPE_CHECKING:  # imported where they are used, so that a program pays only for those
    from concurrent.futures import Future

    from kcache.clients.loader import Loader
    from kcache.engine.batch import Executor, Outcome, Progress
    from kcache.gpu.leases import Lease
    from kcache.gpu.module import Module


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
    ) -> None:
        chosen = settings.load(
            dir=directory, layers=layers, remote=remote, frozen=frozen, timeout=timeout, pch=pch
        )
        logs.set_up(None if chosen.origins["log"] == "default" else chosen.log)
        self._pipeline = pipeline = Pipeline(chosen)
        if chosen.remote:
            from kcache.store.remote import Remote

            pipeline.remote = Remote(chosen.remote, chosen.remote_timeout)
        if path := os.environ.get(launch.RECORDING):
            from kcache.inputs.recording import Recorder

            pipeline.on_request = Recorder(path, lambda: pipeline.toolchain).add
        weakref.finalize(self, pipeline.stop_workers)

    @property
    def directory(self) -> str:
        return self._pipeline.store.root

    def build(
        self,
        *kernels: Kernel | PathLike,
        arch: str | Sequence[str] = (),
        jobs: int | None = None,
        progress: "Progress | None" = None,
    ) -> "list[Outcome]":
        """Compile kernels or source files. A store that can't keep them is only a warning."""
        from kcache.engine import batch as warm
        from kcache.inputs import sources

        described = [k if isinstance(k, Kernel) else Kernel(k) for k in kernels]
        found = sources.jobs(self._pipeline, described, arch, ())
        batch = warm.Warm(self._pipeline, found, must_store=False, progress=progress)
        return batch.run(partial(self._executor, jobs, None), pin=None)

    def warm(
        self,
        *sources: Kernel | PathLike,
        arch: str | Sequence[str] = (),
        include: Sequence[PathLike] = (),
        jobs: int | None = None,
        check: bool = False,
        pin: str | None = None,
        scheduler: str | None = None,
        progress: "Progress | None" = None,
    ) -> "list[Outcome]":
        """Store the kernels of manifests and recordings. One that is not stored has failed."""
        from kcache.engine import batch as warm
        from kcache.inputs.sources import jobs as jobs_of
        from kcache.store import pins

        if pin is not None:
            pins.check_name(pin)
            if check:
                raise UsageError("a check changes nothing, so it can't pin")
        found = jobs_of(self._pipeline, sources or ["."], arch, include)
        batch = warm.Warm(self._pipeline, found, must_store=True, progress=progress)
        return batch.check() if check else batch.run(partial(self._executor, jobs, scheduler), pin)

    def _executor(self, jobs: int | None, scheduler: str | None) -> "Executor":
        if jobs is not None and jobs < 1:
            raise UsageError(f"jobs must be at least 1, not {jobs}")
        if not scheduler:
            pool = self._pipeline.new_pool(jobs)
            pool.start()  # while the misses are explained and put in order
            return pool
        from kcache.service.cluster import Cluster

        return Cluster(self._pipeline, scheduler, jobs)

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
    ) -> "Module":
        """A module for a file, CUDA text or PTX, on `device` or the current one."""
        kernel = Kernel(
            source,
            name=name,
            defines=defines or {},
            include=include or (),
            options=options or (),
            name_expressions=name_expressions or (),
            headers=headers or {},
            cupy_defaults=cupy_defaults,
        )
        return self._loader.load(kernel, device, os.getcwd())

    def submit(self, source: PathLike, *, device: Any = None, **arguments: Any) -> "Future[Module]":
        """Start a `load` in the background. It takes the same arguments."""
        given = {name: value for name, value in arguments.items() if value is not None}
        future = self._loader.submit(Kernel(source, **given), device, os.getcwd())
        future.add_done_callback(lambda _: self)  # or dropping the cache would stop its workers
        return future

    @cached_property
    def _loader(self) -> "Loader":
        from kcache.clients.loader import Loader

        loader: Loader = vars(self).setdefault("_loader", Loader(self._pipeline))  # one, in a race
        return loader

    def install(self) -> None:
        """From here on, CuPy compiles through this cache."""
        from kcache.clients.cupy import dropin

        dropin.install(self._pipeline)
        _installed[:] = [self]

    def close(self) -> None:
        """Stop the workers and write the use counts. This also happens at exit."""
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"kcache.Cache({self.directory!r})"


_installed: list[Cache] = []  # kept alive for CuPy's sake
_default: list[Cache] = []
_default_lock = threading.Lock()


def _default_cache() -> Cache:
    with _default_lock:
        if not _default:
            _default.append(Cache())
        return _default[0]


def load(source: PathLike, **arguments: Any) -> "Module":
    """`Cache.load` on the default cache."""
    return _default_cache().load(source, **arguments)


def install() -> None:
    """`Cache.install` on the default cache."""
    _default_cache().install()


def lease(
    device: Any = None, *, exclusive: bool = False, limit: int | None = None, timeout: float = 600
) -> "AbstractContextManager[Lease]":
    """Make a device and a pooled stream current, once fewer than `limit` leases are out on it."""
    from kcache.gpu import leases
    from kcache.gpu.device import number

    if limit is None:
        limit = _default_cache()._pipeline.settings.max_leases
    return leases.lease(number(device), limit, exclusive, timeout)


def pipeline_of(cache: Cache) -> Pipeline:
    """For the commands that look after a store, which are not part of the library."""
    return cache._pipeline
