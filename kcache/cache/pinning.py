"""For `warm --pin`: pin what a build has needed, once all of it is sure to be there."""

from kcache import tools
from kcache.cache.lookup import Stores
from kcache.model.entry import Entry
from kcache.store import pins
from kcache.store.files import Address
from kcache.util import units
from kcache.util.errors import KcacheError


class Needed:
    """The entries that a build has found or made. Any may have been pruned since."""

    def __init__(self, stores: Stores) -> None:
        self.addresses: set[Address] = set()  # in the store or a layer
        self.entries: list[Entry] = []  # those that can be put back into the store
        self._stores = stores

    def pin(self, name: str) -> None:
        """Write the pin, after putting back any pruned entry. Raise KcacheError if that fails."""
        store = self._stores.own
        if not self.addresses:
            raise KcacheError(f"there is nothing to pin as {name!r}")
        with pins.lock(store):
            for entry in self.entries:
                files = (entry, *tools.companions(entry))
                is_whole = all(store.size(Address.of(each)) is not None for each in files)
                if not is_whole and (problem := self._stores.publish(entry)):
                    raise KcacheError(problem)
            if lost := [at for at in self.addresses if not any(x.size(at) for x in self._stores)]:
                counted = units.count(len(lost), "entry")
                raise KcacheError(f"{counted} left the store meanwhile, so nothing was pinned")
            try:
                pins.write(store, name, (address.key for address in self.addresses))
            except OSError as error:
                problem = f"can't write the pin to {store.root}: {error.strerror}"
                raise KcacheError(problem) from None
