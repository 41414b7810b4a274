"""For `warm --pin`: pin what a build has needed, once all of it is sure to be there."""

from kcache import tools
from kcache.cache.lookup import Stores
from kcache.model.entry import Entry
from kcache.store import pins
from kcache.store.files import Address
from kcache.util import units
from kcache.util.errors import KcacheError


class Needed:
    """The entries and artifacts that a build has found or made. Any may have been pruned since."""

    def __init__(self, stores: Stores) -> None:
        self.keys: set[str] = set()  # of the entries, in the store or a layer
        self.entries: list[Entry] = []  # those that belong in the store
        self.artifacts: set[str] = set()  # their keys
        self.artifact_requests: set[str] = set()
        self._stores = stores

    def pin(self, name: str) -> None:
        """Write the pin, after putting back any pruned entry. Raise KcacheError if that fails."""
        store = self._stores.own
        if not (self.keys or self.artifacts):
            raise KcacheError(f"there is nothing to pin as {name!r}")
        with pins.lock(store):
            for entry in self.entries:
                files = (entry, *tools.named(entry.tool).companions(entry))
                is_whole = all(store.size(Address.of(each)) is not None for each in files)
                if not is_whole and (problem := self._stores.publish(entry)):
                    raise KcacheError(problem)
            if lost := self.artifacts - self._stored_artifacts():
                counted = units.count(len(lost), "artifact")
                raise KcacheError(f"{counted} left the store meanwhile, so nothing was pinned")
            try:
                pins.write(store, name, self.keys | self.artifacts)
            except OSError as error:
                problem = f"can't write the pin to {store.root}: {error.strerror}"
                raise KcacheError(problem) from None

    def _stored_artifacts(self) -> set[str]:
        buckets = [store.artifacts for store in self._stores]
        found = (bucket.candidates(x) for bucket in buckets for x in self.artifact_requests)
        return {build.key for builds in found for build in builds}
