"""Read entries and check their headers while a program waits for its CUDA context.

The entries that were used last are a guess at what it will ask for. A wrong guess costs idle
time only: whatever is checked here just fills the memory that lookups would fill themselves.
"""

import gc
import os
import threading
import time
from contextlib import suppress

from kcache.engine.engine import Pipeline
from kcache.support.errors import KcacheError

_ENTRIES = 256
_KEPT_BYTES = 64 << 10  # an entry that is never asked for stays in memory
_LULL_SECONDS = 0.005


class Prefetch:
    def __init__(self, pipeline: Pipeline, cupy_folder: str) -> None:
        self._pipeline = pipeline
        self._cupy_folder = cupy_folder
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="kcache prefetch", daemon=True)
        with suppress(RuntimeError):
            self._thread.start()
            os.register_at_fork(before=self._finish)  # or the child could inherit a held lock

    def stop(self) -> None:
        self._stopped = True

    def _finish(self) -> None:
        self.stop()
        self._thread.join(2)

    def _wait_for_a_lull(self) -> None:
        """Until no object comes or goes. Any sooner, this would fight the program for the GIL."""
        before = None
        while not self._stopped and (now := gc.get_count()) != before:
            before = now
            time.sleep(_LULL_SECONDS)

    def _run(self) -> None:
        self._wait_for_a_lull()
        if self._stopped:
            return
        from kcache.store.index import Index

        for store in self._pipeline.stores.values():
            with suppress(OSError, KcacheError), Index(store, as_is=True) as index:
                for row in list(index.rows(order="used", descending=True, limit=_ENTRIES)):
                    if self._stopped:
                        return
                    site = row.site
                    is_ours = site and any(f.startswith(self._cupy_folder) for f in site.toolkit)
                    if site and is_ours and (entry := store.read(row.address)):
                        self._pipeline.includes_hold(entry, site)
                        self._pipeline.doubts.learn(entry)
                        if row.size <= _KEPT_BYTES:
                            self._pipeline.read_ahead[row.address] = entry
