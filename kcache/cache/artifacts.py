"""Get and put a framework's artifacts, and report what became of each request."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, NamedTuple

from kcache.cache.lookup import Stores
from kcache.cache.reporter import Reporter
from kcache.ipc import run_state
from kcache.model import artifact
from kcache.model.artifact import Artifact, ArtifactRequest
from kcache.model.reasons import Origin
from kcache.settings import Settings
from kcache.store.files import Address
from kcache.store.old_formats import artifacts as legacy_artifacts
from kcache.util.errors import DamagedError

if TYPE_CHECKING:  # needed only for a remote or `auto_prune`
    from kcache.ipc.client import ServiceClient

# Returns an artifact's conditions. It is called only when needed, since it may ask the driver.
Conditions = Callable[[], Mapping[str, str]]


class Found(NamedTuple):
    """An artifact, and where it came from."""

    artifact: Artifact
    origin: Origin


def find(
    stores: Stores, service: "ServiceClient | None", request: str, ending: Callable[[], str]
) -> Iterator[Found]:
    """Yield the artifacts of a request's digest whose keys end in `ending()`, nearest first.

    The remote is asked, through `service`, only if the caller goes on past all the local ones.
    """
    seen = set()
    for store in stores:
        fitting = [at for at in store.artifacts.candidates(request) if at.key.endswith(ending())]
        for each in stores.usable(store.artifacts, fitting):
            seen.add(each.key)
            yield Found(each, Origin.LAYER if store.is_layer else Origin.STORE)
    while service and service.options.remote:
        if not (fetched := service.fetch_artifact(request, ending(), sorted(seen))):
            return
        seen.add(fetched.key)
        yield Found(fetched, Origin.REMOTE)


class ArtifactCache:
    """What the frameworks' adapters use. Safe under threads and forks."""

    def __init__(
        self,
        stores: Stores,
        service: Callable[[], "ServiceClient"],
        reporter: Reporter,
        settings: Settings,
    ) -> None:
        self._stores = stores
        self._service = service
        self._reporter = reporter
        self._settings = settings

    def candidates(self, request: ArtifactRequest, conditions: Conditions) -> Iterator[Found]:
        """Yield each variant that is valid here. Report the one that is taken to `used`."""

        def ending() -> str:
            return artifact.key_ending(request, conditions())

        service = self._service() if self._settings.remote else None
        found = find(self._stores, service, request.digest, ending)
        return (each for each in found if not legacy_artifacts.is_unusable(each.artifact))

    def used(self, request: ArtifactRequest, found: Found, spent: float = 0) -> None:
        """Count a hit that took `spent` seconds to load, and add the artifact to any recording."""
        self._reporter.artifact_used(*found, request.context, spent)
        self._reporter.artifact_requested(request, found.artifact.key)

    def get(
        self,
        request: ArtifactRequest,
        conditions: Conditions,
        accepts: Callable[[Found], object] = bool,
    ) -> dict[str, bytes] | None:
        """Return the files of the first variant that the caller `accepts`, and count the hit.

        If there is none, return None and count nothing.
        """
        if not (found := next(filter(accepts, self.candidates(request, conditions)), None)):
            return None
        files = found.artifact.files
        self.used(request, found)
        return files

    def is_released(self, found: Found) -> bool:
        """Return whether an artifact is in a layer or a pin, which all ranks of a job share."""
        from kcache.store import pins

        pinned = (pin.keys for pin in pins.read_all(self._stores.own).values())
        return found.origin is Origin.LAYER or any(found.artifact.key in keys for keys in pinned)

    def may_use_own_folder(self, request: ArtifactRequest) -> bool:
        """Return whether the framework may look in its own folder for what the stores lack.

        It may not during a recording or an audit, which must see every compile. Nor may it if a
        store has the key under other conditions, since the folder may hold that very result.
        """
        if self._reporter.recordings or run_state.AUDIT in os.environ:
            return False
        return not any(store.artifacts.candidates(request.digest) for store in self._stores)

    def lock(self, request: ArtifactRequest, timeout: float) -> AbstractContextManager[object]:
        """Return the lock that lets one process or thread make an artifact while others wait."""
        return self._stores.own.artifacts.lock(request.digest, timeout)

    def missed(self, request: ArtifactRequest, conditions: Conditions) -> None:
        """Count and journal a miss, with its explanation. Call this before `put`."""
        from kcache.cache.explain.details import explain_miss

        miss = explain_miss(self._stores, request, conditions())
        self._reporter.artifact_missed(request, artifact.key_of(request, conditions()), miss)

    def put(
        self,
        request: ArtifactRequest,
        conditions: Conditions,
        files: Mapping[str, bytes],
        seconds: float,
        variant: str = "",
        has_data: bool = False,
    ) -> None:
        """Record what the framework has just made in `seconds`, and store it unless frozen."""
        variant += self._suffix(request, artifact.key_of(request, conditions(), variant))
        made = artifact.create(
            request, conditions(), variant, files, time.time(), seconds, has_data
        )
        if not self._settings.frozen:
            self._publish(made)
        self._reporter.artifact_made(made)
        self._reporter.artifact_requested(request, made.key)

    def _suffix(self, request: ArtifactRequest, key: str) -> str:
        """Return what a variant needs if release 0.3.0 has stored an artifact at `key`, or "".

        That one may be unusable, and a pin could not tell two builds of one key apart.
        """
        with suppress(OSError, DamagedError):
            existing = self._stores.own.artifacts.read(Address(request.digest, key))
            if existing and existing.is_legacy:
                return " (made again)"
        return ""

    def _publish(self, made: Artifact) -> None:
        if problem := self._stores.publish_artifact(made):
            warning = f"{problem}; {made.request.client}'s work is not kept"
            self._reporter.warnings.once(warning, "unstored")
        elif self._settings.auto_prune:
            self._service().note_write()
