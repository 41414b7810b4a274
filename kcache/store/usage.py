"""What a process has to tell the index: its uses of entries, and its counts.

Each is appended at once to a file of the process's own in `uses/`, so it outlives a kill. The
next process to write to the index moves them there. This needs no thread and no lock.
"""

import atexit
import logging
import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress

from kcache.model.entry import Entry
from kcache.model.reasons import Bypass, Reason
from kcache.model.request import Site, content_digest
from kcache.store.files import Address, Store
from kcache.util import caller
from kcache.util.errors import Cause, KcacheError

log = logging.getLogger("kcache")

HITS = "hits"
SECONDS_SAVED = "seconds saved"
SECONDS_LOST = "seconds lost"  # the part of those that was compiled again after all
MISS = "miss: "  # a counter's name is this and the reason
BYPASS = "bypass: "
CAUSE = "uncacheable: "  # and then why; these add up to the bypasses for `options`
CLIENT = "client: "  # and then its name and what is counted; the rest is CuPy's
GUESSES_BUILT, GUESSES_USED = "guesses built", "guesses used"

_LOCK_SECONDS = 2.0
_FLUSH_SECONDS = 1
_BACKLOG_BYTES = 4 << 20  # a process that has written this much tells the index before it ends


class Ledger:
    """Safe under threads and forks, and never raises for a store that can't be written."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.program = _program()
        self._name = self.program + os.urandom(8).hex()
        self._published: list[Address] = []
        self._has_news = False
        self._next_flush, self._flushing = 0.0, threading.Lock()

    def published(self, address: Address) -> None:
        self._published.append(address)
        self._flush_at_exit()

    def used(self, entry: Entry, site: Site, hit: bool = True) -> None:
        counts = {HITS: 1, SECONDS_SAVED: entry.built.seconds} if hit else {}
        counts |= _for(site.client, "hits") if hit else {}
        self._append(counts, entry.key, site)

    def missed(self, reason: Reason, client: str = "") -> None:
        self._append({MISS + reason: 1} | _for(client, "misses"))

    def guessed(self, was_used: bool) -> None:
        self._append({GUESSES_USED if was_used else GUESSES_BUILT: 1})

    def bypassed(self, reason: Bypass, client: str = "", cause: Cause | None = None) -> None:
        counts = {BYPASS + reason: 1} | ({CAUSE + cause: 1} if cause else {})
        self._append(counts | _for(client, "bypassed"))

    def compiled_again(self, seconds: float) -> None:
        """Take back the time that a hit seemed to save."""
        self._append({SECONDS_LOST: seconds})

    def _append(self, counts: Mapping[str, float], key: str = "", site: Site | None = None) -> None:
        place = site.as_row() if site else "null"
        added = ", ".join([f'"{name}": {amount}' for name, amount in counts.items()])
        line = f'[{time.time()}, {{{added}}}, "{key}", {place}]\n'.encode()
        with suppress(OSError):
            status = self._write(line)
            if not status.st_nlink:  # the index took the file at that very moment
                self._write(line)
            self._flush_at_exit()
            if status.st_size % _BACKLOG_BYTES < len(line) < status.st_size:
                self.flush()

    def _path(self) -> str:
        return f"{self._store.base}/uses/{self._name}-{os.getpid()}"

    def _write(self, line: bytes) -> os.stat_result:
        # Opened each time, because the program may close descriptors that it does not know.
        path = self._path()
        try:
            fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
        except FileNotFoundError:
            fd = self._store.create(path, os.O_APPEND)
        try:
            os.write(fd, line)
            return os.fstat(fd)
        finally:
            os.close(fd)

    def _flush_at_exit(self) -> None:
        if not self._has_news:
            self._has_news = True
            atexit.register(self.flush)

    def abandon(self) -> None:
        """Leave what has been written for the next process to move into the index."""
        atexit.unregister(self.flush)

    def flush_now_and_then(self) -> None:
        """For the service, while a program waits for it. It takes other processes' files too."""
        with self._flushing:
            if time.monotonic() > self._next_flush:
                self.flush(even_if_idle=True)
                self._next_flush = time.monotonic() + _FLUSH_SECONDS

    def flush(self, even_if_idle: bool = False) -> None:
        """If the index is out of reach, all stays on disk for the next process."""
        if not (self._has_news or even_if_idle):
            return
        from kcache.store import database, uses  # SQLite is not needed for a hit

        self._has_news, store = False, self._store
        atexit.unregister(self.flush)
        published, self._published = self._published, []
        for _ in range(2):
            try:
                db = database.open_shared(store, _LOCK_SECONDS)
                with closing(db), database.transaction(db):
                    for address in published:
                        database.refresh(db, store, address)
                    uses.absorb(db, store, remove=True)
            except database.FAILURES as error:
                log.debug("the index was not updated: %s", error)
                if not database.is_corrupt(error):
                    return
                database.discard(store)
            except KcacheError:  # the store lies behind a link, so nobody will ever read the file
                with suppress(OSError):
                    os.unlink(self._path())
                return
            else:
                for address in published:
                    store.settle(address)
                return


def _for(client: str, counted: str) -> dict[str, int]:
    return {f"{CLIENT}{client} {counted}": 1} if client and client.lower() != "cupy" else {}


def _program() -> str:
    """16 digits that stand for the command line, without its folders and its numbers."""
    words = " ".join(word.rpartition("/")[2] for word in caller.command())
    return content_digest(re.sub("[0-9]", "", words).encode(errors="replace"))[:16]
