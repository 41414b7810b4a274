"""Get and put a framework's artifacts, and report what became of each request."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, NamedTuple

from kcache.cache.lookup import Stores
from kcache.cache.reporter import Reporter
from kcache.model import artifact
from kcache.model.artifact import Artifact, ArtifactRequest
from kcache.model.reasons import Origin
from kcache.settings import Settings
from kcache.store.files import Address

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
        return find(self._stores, service, request.digest, ending)

    def used(self, found: Found) -> None:
        self._reporter.artifact_used(*found)

    def get(self, request: ArtifactRequest, conditions: Conditions) -> dict[str, bytes] | None:
        """Return an artifact's files and count the hit, or else return None and count nothing."""
        if not (found := next(self.candidates(request, conditions), None)):
            return None
        files = found.artifact.files
        self.used(found)
        return files

    def adopt(
        self,
        request: ArtifactRequest,
        conditions: Conditions,
        files: Mapping[str, bytes],
        variant: str = "",
    ) -> bool:
        """Store files that only the framework's own folder has, and count a hit.

        Return False instead if they are a copy of an artifact that is not valid here. kcache on
        another machine may have written that into a shared folder.
        """
        for store in self._stores:
            for address in store.artifacts.candidates(request.digest):
                with suppress(Exception):
                    other = store.artifacts.read(address)
                    if other and other.files == files and other.conditions != conditions():
                        return False
        self.used(Found(self._store(request, conditions(), files, 0, variant), Origin.FRAMEWORK))
        return True

    def lock(self, request: ArtifactRequest, timeout: float) -> AbstractContextManager[object]:
        """Return the lock that lets one process or thread make an artifact while others wait."""
        return self._stores.own.artifacts.lock(request.digest, timeout)

    def missed(self, request: ArtifactRequest, conditions: Conditions) -> None:
        """Count and journal a miss, with its explanation. Call this before `put`."""
        from kcache.cache.explain.artifacts import explain_miss

        miss = explain_miss(self._stores, request, conditions())
        self._reporter.artifact_missed(request, artifact.key_of(request, conditions()), miss)

    def put(
        self,
        request: ArtifactRequest,
        conditions: Conditions,
        files: Mapping[str, bytes],
        seconds: float,
        variant: str = "",
    ) -> None:
        """Store what the framework has just made, which took `seconds`."""
        self._reporter.artifact_made(self._store(request, conditions(), files, seconds, variant))

    def _store(
        self,
        request: ArtifactRequest,
        conditions: Mapping[str, str],
        files: Mapping[str, bytes],
        seconds: float,
        variant: str,
    ) -> Artifact:
        """Make an artifact and, unless frozen, write it to the store or warn that this failed."""
        usual = Address(request.digest, artifact.key_of(request, conditions, variant))
        with suppress(OSError):
            owner = os.lstat(self._stores.own.artifacts.path(usual)).st_uid
            if request.kind.is_host_code and owner not in (0, os.geteuid()):
                variant += f" (user {os.geteuid()})"  # or two users would replace each other's
        made = artifact.create(request, conditions, variant, files, time.time(), seconds)
        if self._settings.frozen:
            return made
        if problem := self._stores.publish_artifact(made):
            self._reporter.warnings.once(
                f"{problem}; {request.client}'s work is not kept", "unstored"
            )
        elif self._settings.auto_prune:
            self._service().note_write()
        return made
