"""`auto_prune`: keep stores within `max_size`, on a thread that no request waits for."""

import threading
import time
from contextlib import suppress

from kcache.cache.lookup import Stores
from kcache.ipc.messages import CompileOptions
from kcache.util import processes
from kcache.util.errors import KcacheError

_AT_WORK_SECONDS = 60  # for so long after its last write, a running command's entries are spared


class Evictor:
    """Evicts entries from stores that have outgrown `max_size`, but none of a running command's.

    `note_write` only marks a store, so that one pass of eviction serves many writes.
    """

    def __init__(self) -> None:
        self._grown: dict[Stores, CompileOptions] = {}  # with the options of the last write
        self._last_writes: dict[tuple[int, float], float] = {}  # by a client's id and start time
        self._evicting = threading.Lock()

    def note_write(self, stores: Stores, options: CompileOptions) -> None:
        if options.max_size is not None:
            self._last_writes[options.pid, options.started] = time.monotonic()
            self._grown[stores] = options

    def evict(self) -> None:
        """Evict from each store that has grown. A failure is left for the next write to retry."""
        with self._evicting:
            while self._grown:
                from kcache.store.eviction import keep_size

                stores, options = self._grown.popitem()
                since = min([options.started, *self._starts_of_those_at_work()])
                with suppress(KcacheError, OSError):
                    keep_size(stores.own, options.max_size or 0, since)

    def _starts_of_those_at_work(self) -> list[float]:
        for (pid, started), when in list(self._last_writes.items()):
            if time.monotonic() - when > _AT_WORK_SECONDS or not processes.is_running(pid):
                del self._last_writes[pid, started]
        return [started for _, started in list(self._last_writes)]
