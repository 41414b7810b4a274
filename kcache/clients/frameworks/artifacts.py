"""Artifacts: the entries that only a framework can make, and that it finds by its own key."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import StrEnum
from typing import NamedTuple

from kcache.clients.components import Components
from kcache.ipc import run_state
from kcache.ipc.answer import Answer
from kcache.model.reasons import Origin
from kcache.model.request import Compiler, IncludeContext, Job, Request, SourceVersion

# Returns an artifact's conditions. It is called only when needed, since it may ask the driver.
Conditions = Callable[[], Mapping[str, str]]

_SMALL_ARRAY_BYTES = 32


class Kind(StrEnum):
    """What an artifact holds. The values appear in JSON and in keys."""

    TUNING = "tuning"  # the result of an autotuner, as JSON; the others are host code
    LIBRARY = "library"  # a shared library for the host, such as one of Triton's launchers
    GRAPH = "graph"  # Inductor's compiled graph, pickled
    AUTOGRAD = "autograd"  # AOTAutograd's traced graph, pickled
    EXECUTABLE = "executable"  # XLA's


class ArtifactRequest(NamedTuple):
    """What a framework looks up. Only the first three fields are hashed."""

    client: str
    kind: Kind
    framework_key: str
    name: str
    version: str  # of the framework
    arch: str = "host"
    defines: str = ""  # tells the specializations of one kernel apart in a list
    details: Mapping[str, str] = {}  # the parts of the framework's key, as far as it tells them
    versions: tuple[SourceVersion, ...] = ()  # of the user's files that define it

    def job(self, conditions: Conditions = dict) -> Job:
        return Job(
            Request(self.framework_key, (), self.arch, self.kind.value, framework=self.client),
            IncludeContext(tool=self.client, client=self.client, versions=self.versions),
            self.name,
            Compiler("", "", f"{self.client} {self.version}"),
            is_host_code=self.kind is not Kind.TUNING,
            conditions=conditions(),
            details=self.details,
            defines=self.defines,
        )


def is_data(sizes: Sequence[int]) -> bool:
    """Return whether constant arrays of these sizes, in bytes, count as the program's data.

    A few small ones do not: compilers make those themselves, as for a generator of random numbers.
    """
    return max(sizes, default=0) >= _SMALL_ARRAY_BYTES or sum(sizes) > 4 * _SMALL_ARRAY_BYTES


class ArtifactCache:
    """The resolver, as the frameworks' adapters use it. Safe under threads and forks."""

    def __init__(self, components: Components) -> None:
        self._components = components
        self._stores, self._resolver = components.stores, components.resolver

    def candidates(self, request: ArtifactRequest, conditions: Conditions) -> Iterator[Answer]:
        """Yield each variant that is valid here. Report the one that is taken to `used`."""
        if self._components.settings.lookup_remote or self._is_stored(request):
            yield from self._resolver.candidates(request.job(conditions))

    def used(self, request: ArtifactRequest, found: Answer, spent: float = 0) -> None:
        self._resolver.use(request.job(), found, spent)

    def get(
        self,
        request: ArtifactRequest,
        conditions: Conditions,
        accepts: Callable[[Answer], object] = bool,
    ) -> dict[str, bytes] | None:
        """Return the files of the first variant that the caller `accepts`, and count the hit.

        If there is none, return None and count nothing.
        """
        if not (found := next(filter(accepts, self.candidates(request, conditions)), None)):
            return None
        files = dict(found.entry.files)
        self.used(request, found)
        return files

    def is_released(self, found: Answer) -> bool:
        """Return whether an artifact is in a layer or a pin, which all ranks of a job share."""
        from kcache.store import pins

        pinned = (pin.keys for pin in pins.read_all(self._stores.own).values())
        return found.origin is Origin.LAYER or any(found.entry.key in keys for keys in pinned)

    def may_use_own_folder(self, request: ArtifactRequest) -> bool:
        """Return whether the framework may look in its own folder for what the stores lack.

        It may not during a recording or an audit, which must see every compile. Nor may it if a
        store has the key under other conditions, since the folder may hold that very result.
        """
        is_watched = self._components.reporter.recordings or run_state.AUDIT in os.environ
        return not (is_watched or self._is_stored(request))

    def _is_stored(self, request: ArtifactRequest) -> bool:
        digest = request.job().request.digest
        return any(store.candidates(digest) for store in self._stores)

    def lock(self, request: ArtifactRequest, timeout: float) -> AbstractContextManager[object]:
        """Return the lock that lets one process or thread make an artifact while others wait."""
        return self._stores.own.lock(request.job().request.digest, timeout)

    def missed(self, request: ArtifactRequest, conditions: Conditions) -> None:
        """Count and journal a miss, with its explanation. Call this before `put`."""
        self._resolver.note_miss(request.job(conditions))

    def put(
        self,
        request: ArtifactRequest,
        conditions: Conditions,
        files: Mapping[str, bytes],
        seconds: float,
        variant: str = "",
        has_data: bool = False,
    ) -> None:
        job = request.job(conditions)
        self._resolver.put(job, files, seconds, variant=variant, has_data=has_data)
