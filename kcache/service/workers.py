"""All the places where a service can compile: a pool for each compiler, and any clusters."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from kcache import tools
from kcache.ipc.messages import Cluster, CompileOptions
from kcache.ipc.server import Peer
from kcache.model.client import FindProfile
from kcache.model.entry import Entry
from kcache.model.request import DEFAULT_TOOL, Compiler, Job
from kcache.service import capacity
from kcache.service.pool import Check, Pool
from kcache.service.slots import Memory, Slots
from kcache.tools.pch_folder import PchFolder
from kcache.tools.running import Precompile

if TYPE_CHECKING:
    from kcache.service.cluster import DaskWorkers


class Workers:
    """Sends each job to a local pool or a Dask cluster. The local pools share one `Slots`."""

    def __init__(self, find_profile: FindProfile) -> None:
        """A Dask worker calls `find_profile` on its own machine, to find its own compiler."""
        self._find_profile = find_profile
        self._lock = threading.Lock()
        self._pools: dict[Compiler, Pool] = {}
        self._clusters: dict[tuple[Cluster, Compiler], DaskWorkers] = {}
        self._slots = Slots(1)
        self._memory = Memory(capacity.free_bytes)
        self._cpus: set[int] = set()
        self._groups_seen: set[str] = set()

    def pool(self, compiler: Compiler) -> Pool:
        return self._pools.setdefault(compiler, Pool(compiler))

    def preload(self, compiler: Compiler | None) -> None:
        """Have a compiler loaded in the background. None stands for CuPy's NVRTC."""
        compiler = compiler or self._find_profile(DEFAULT_TOOL, "").compiler
        if not compiler.missing:
            self.pool(compiler).start()

    def slots(self, compiler: Compiler, cluster: Cluster | None, peer: Peer) -> Slots:
        return self._dask(compiler, cluster).slots if cluster else self.local_slots(peer)

    def local_slots(self, peer: Peer) -> Slots:
        with self._lock:
            # Ranks are often bound to a core each. The service may use the cores of them all.
            if not self._cpus.issuperset(peer.cpus):
                self._cpus.update(peer.cpus)
                self._slots.count = capacity.workers(len(self._cpus))
        return self._slots

    def compile(
        self, job: Job, options: CompileOptions, check: Check, differences: Callable[[Entry], str]
    ) -> Entry:
        """Compile the job on `options.cluster` if set, or else here. The caller must hold a slot.

        `differences` is used only for a cluster's entries. It returns how an entry's inputs differ
        from this machine's, or "" if they don't.
        """
        if options.precompile is None:
            options = options._replace(precompile=self._precompile(job, options.pch_folder))
        if options.cluster:
            dask = self._dask(job.compiler, options.cluster)
            return dask.compile(job, options, check, differences)
        pool, slots = self.pool(job.compiler), self._slots
        with self._memory.take(max(0, int(job.details.get("megabytes", 0))) << 20, check):
            return pool.compile(job, options, check, sorted(self._cpus), lambda: slots.is_in_demand)

    def _precompile(self, job: Job, pch_folder: PchFolder | None) -> Precompile:
        """Choose whether the job builds a precompiled header (PCH), or only uses an existing one.

        It builds one if a job with the same PCH came before or is likely to follow, or if it is
        slow and `pch_folder` can keep the PCH for later runs.
        """
        cost = tools.of(job).cost(job)
        is_repeated = cost.group in self._groups_seen
        self._groups_seen.add(cost.group)
        if cost.group and (cost.has_siblings or is_repeated):
            return Precompile.SHARED
        is_for_later = cost.is_worth_a_pch and pch_folder and pch_folder.fits_a_large_pch
        # Building a PCH inline adds up to a fifth to a compile, which pays only if kernels get
        # edited. For a native job, look-ahead builds it on an idle core instead.
        if is_for_later and not job.context.is_native:
            return Precompile.INLINE
        return Precompile.IF_CACHED

    def _dask(self, compiler: Compiler, cluster: Cluster) -> "DaskWorkers":
        from kcache.service.cluster import DaskWorkers

        with self._lock:
            if (key := (cluster, compiler)) not in self._clusters:
                local = self.pool(compiler)
                self._clusters[key] = DaskWorkers(cluster, compiler, local, self._find_profile)
            return self._clusters[key]

    def release(self, cluster: Cluster) -> None:
        for key in [key for key in list(self._clusters) if key[0].session == cluster.session]:
            if dask := self._clusters.pop(key, None):
                dask.close()

    def stop_idle(self, seconds: float) -> None:
        for pool in list(self._pools.values()):
            pool.stop_idle(seconds)

    def close(self) -> None:
        for cluster, _ in list(self._clusters):
            self.release(cluster)
        for pool in self._pools.values():
            pool.close()
