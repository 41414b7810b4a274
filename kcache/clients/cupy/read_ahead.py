"""Read entries and check their headers while a program waits for its CUDA context.

The entries that were used last are a guess at what it will ask for. A wrong guess costs idle
time only: this just does early what a lookup would otherwise do itself.
"""

import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from kcache.clients.cupy import installation
from kcache.engine.stores import Stores
from kcache.model.request import Compiler
from kcache.store.files import Store
from kcache.tools.nvrtc import doubts
from kcache.tools.nvrtc.tool import TOOL as NVRTC

_ENTRIES = 256
_KEPT_BYTES = 64 << 10  # an entry that is never asked for stays in memory
_LULL_SECONDS = 0.005


class ReadAhead:
    """A thread that runs once, and stops at the program's first compile or fork."""

    def __init__(self, stores: Stores, cupy_folder: str) -> None:
        self._stores = stores
        self._cupy_folder = cupy_folder
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="kcache read-ahead", daemon=True)
        with suppress(RuntimeError):
            self._thread.start()
            os.register_at_fork(before=self._finish)  # or the child could inherit a held lock

    def stop(self) -> None:
        self._stopped = True

    def _finish(self) -> None:
        self.stop()
        self._thread.join(2)

    def _wait_for_a_lull(self) -> None:
        """Wait until the program makes no objects, and so has no use for the interpreter's lock."""
        before = None
        while not self._stopped and (now := gc.get_count()) != before:
            before = now
            time.sleep(_LULL_SECONDS)

    def _run(self) -> None:
        self._wait_for_a_lull()
        if self._stopped:
            return
        with _descriptors_guarded() as reading:
            with reading, suppress(Exception):
                for library in installation.nvrtc_wheels()[:1]:  # likely the one that CuPy loads
                    NVRTC.identify(library)
            for store in self._stores:
                with suppress(Exception):
                    self._read(store, reading)

    def _read(self, store: Store, reading: AbstractContextManager[object]) -> None:
        with reading:
            from kcache.store.index import Index

            with Index(store, as_is=True) as index:
                rows = list(index.rows(order="used", descending=True, limit=_ENTRIES))
        for row in rows:
            if self._stopped:
                return
            site = row.site
            if (
                not site
                or site.tool
                or not any(f.startswith(self._cupy_folder) for f in site.toolkit)
            ):
                continue
            with reading:
                if entry := store.read(row.address):
                    self._stores.includes_hold(
                        entry, Compiler(entry.tool, "", entry.compiler), site
                    )
                    doubts.learn(entry)
                    if row.size <= _KEPT_BYTES:
                        self._stores.read_ahead.setdefault(row.request, (store, entry))


@contextmanager
def _descriptors_guarded() -> Iterator[AbstractContextManager[object]]:
    """Yields a lock to hold while a file is open. Meanwhile the program's closes wait for it.

    A program that closes every descriptor would close ours too. Its next file would get the same
    number, and we would then close that.
    """
    lock, pid = threading.RLock(), os.getpid()

    def waiting(close: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any, **keywords: Any) -> None:
            with lock if os.getpid() == pid else nullcontext():
                close(*arguments, **keywords)

        return call

    originals = {name: getattr(os, name) for name in ("close", "closerange")}
    guarded = {name: waiting(close) for name, close in originals.items()}
    vars(os).update(guarded)
    try:
        yield lock
    finally:
        vars(os).update({k: v for k, v in originals.items() if getattr(os, k) is guarded[k]})
