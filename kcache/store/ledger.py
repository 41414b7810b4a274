"""What this process has to tell the index, written in batches and never in a caller's way."""

import logging
import os
import threading
import time
from collections import defaultdict
from contextlib import closing, suppress

from kcache.entry import Entry
from kcache.request import Site
from kcache.store.files import Address, Store

log = logging.getLogger("kcache")

HITS = "hits"
SECONDS_SAVED = "seconds saved"
MISS = "miss: "  # and the reason
BYPASS = "bypass: "

_DELAY_SECONDS = 2.0
_LOCK_SECONDS = 2.0

# A fork waits for a write to end, or its child would inherit an import or a transaction half done.
_writing = threading.Lock()
os.register_at_fork(
    before=_writing.acquire, after_in_parent=_writing.release, after_in_child=_writing.release
)


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._scheduled = False
        self._published: list[Address] = []
        self._uses: dict[str, tuple[int, float, Site]] = {}
        self._counters: dict[str, float] = defaultdict(int)

    def published(self, address: Address) -> None:
        with self._lock:
            self._published.append(address)
            self._schedule()

    def used(self, entry: Entry, site: Site, hit: bool = True) -> None:
        with self._lock:
            earlier = self._uses[entry.key][0] if entry.key in self._uses else 0
            self._uses[entry.key] = (earlier + hit, time.time(), site)
            self._schedule()

    def count(self, name: str, amount: float = 1) -> None:
        with self._lock:
            self._counters[name] += amount
            self._schedule()

    def _schedule(self) -> None:
        if not self._scheduled:
            with suppress(RuntimeError):  # the interpreter is ending, and flushes as it does
                threading.Thread(
                    target=self._flush_later, name="kcache ledger", daemon=False
                ).start()
                self._scheduled = True

    def _flush_later(self) -> None:
        # The end of the main thread cuts the delay short, even where atexit does not run.
        threading.main_thread().join(_DELAY_SECONDS)
        self.flush()

    def flush(self) -> None:
        """If the index is out of reach, use counts are lost. New entries stay pending."""
        with _writing:
            with self._lock:
                published, uses, counters = self._published, self._uses, self._counters
                self._published, self._uses, self._counters = [], {}, defaultdict(int)
                self._scheduled = False
            if published or uses or counters:
                self._write(published, uses, counters)

    def _write(
        self,
        published: list[Address],
        uses: dict[str, tuple[int, float, Site]],
        counters: dict[str, float],
    ) -> None:
        from kcache.store import database  # SQLite is not needed for a hit

        for _ in range(2):
            try:
                db = database.open_shared(self._store, _LOCK_SECONDS)
                with closing(db), database.transaction(db):
                    for address in published:
                        database.refresh(db, self._store, address)
                    for key, use in uses.items():
                        database.note_use(db, key, *use)
                    for name, amount in counters.items():
                        database.add_to_counter(db, name, amount)
            except database.FAILURES as error:
                log.debug("the index was not updated: %s", error)
                if not database.is_corrupt(error):
                    return
                database.discard(self._store)
            else:
                for address in published:
                    self._store.settle(address)
                return
