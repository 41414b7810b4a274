"""`auto_prune`: keep stores within `max_size`, on a thread that no request waits for."""

import threading
from contextlib import suppress

from kcache.cache.lookup import Stores
from kcache.ipc.messages import CompileOptions
from kcache.util.errors import KcacheError


class Evictor:
    """Notes which stores have grown, so that one pass of eviction serves many writes."""

    def __init__(self) -> None:
        self._grown: dict[Stores, int] = {}  # each store's `max_size`
        self._started: dict[Stores, float] = {}  # when its earliest client started
        self._evicting = threading.Lock()

    def note_write(self, stores: Stores, options: CompileOptions) -> None:
        if options.max_size is not None:
            self._started[stores] = min(self._started.get(stores, options.started), options.started)
            self._grown[stores] = options.max_size

    def evict(self) -> None:
        """Evict from each store that has grown. A failure is left for the next write to retry."""
        with self._evicting:
            while self._grown:
                from kcache.store.eviction import keep_size

                stores, max_size = self._grown.popitem()
                with suppress(KcacheError, OSError):
                    keep_size(stores.own, max_size, self._started[stores])
