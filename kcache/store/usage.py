"""Usage: hits, misses, and which program requested which entry.

A process appends each event at once to a usage log of its own in `uses/`, so the event survives a
kill, and a hit needs no thread, lock or SQLite. The next process that writes to the index absorbs
the logs into it.
"""

import atexit
import json
import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import lru_cache

from kcache.model.entry import BUCKET, Entry
from kcache.model.reasons import BypassReason, Origin, Reason
from kcache.model.request import IncludeContext, content_digest
from kcache.store import counters
from kcache.store.files import Address, Store
from kcache.util import caller
from kcache.util.errors import Cause, KcacheError
from kcache.util.logs import log

_LOCK_SECONDS = 2.0
_FLUSH_SECONDS = 1
_MOST_WAITING_LOGS = 16
_BACKLOG_BYTES = 4 << 20  # a process flushes its log each time it has written this much

_as_row = lru_cache(64)(json.dumps)  # most of a program's kernels share a context


class UsageLog:
    """One process's usage log.

    It is safe under threads and forks, and never raises for a store that can't be written.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.program = _program()
        self._name = self.program + os.urandom(8).hex()
        self._published: list[Address] = []
        self._needs_flush = False
        self._next_flush, self._flushing = 0.0, threading.Lock()

    def published(self, address: Address) -> None:
        self._published.append(address)
        self._flush_at_exit()

    def used(
        self,
        entry: Entry,
        context: IncludeContext,
        hit: Origin | None,
        saved: float = 0,
        by_a_program: bool = True,
    ) -> None:
        """Log a use of an entry. `hit` is where it was found, or None if the use is not a hit."""
        counts = {counters.HITS: 1, counters.SECONDS_SAVED: saved} if hit else {}
        counts[counters.PROGRAM_USES if by_a_program else counters.COMMAND_USES] = 1
        counts |= counters.of_client(context.client, "hits", hit) if hit else {}
        self._append(counts, entry.key, context)

    def hit_in_own_folder(self, client: str) -> None:
        """Count a hit in a framework's own cache folder, for which the store has no file."""
        self._append({counters.HITS: 1} | counters.of_client(client, "hits", Origin.FRAMEWORK))

    def missed(self, reason: Reason, client: str) -> None:
        self._append({counters.MISS + reason: 1} | counters.of_client(client, "misses", reason))

    def speculated(self, was_used: bool) -> None:
        self._append({counters.SPECULATIVE_USED if was_used else counters.SPECULATIVE_BUILT: 1})

    def bypassed(self, reason: BypassReason, client: str, cause: Cause | None = None) -> None:
        counts = {counters.BYPASS + reason: 1} | ({counters.CAUSE + cause: 1} if cause else {})
        self._append(counts | counters.of_client(client, "bypassed", reason))

    def compiled_again(self, seconds: float) -> None:
        """Take `seconds` off the time saved, since the real compiler had to run despite a hit."""
        self._append({counters.SECONDS_LOST: seconds, counters.SECONDS_COMPILING: seconds})

    def compiled(self, seconds: float) -> None:
        self._append({counters.SECONDS_COMPILING: seconds})

    def advised(self) -> None:
        self._append({counters.ADVISED: 1})

    def _append(
        self, counts: Mapping[str, float], key: str = "", context: IncludeContext | None = None
    ) -> None:
        place = _as_row(context) if context else "null"
        added = ", ".join([f'"{name}": {amount}' for name, amount in counts.items()])
        line = f'[{time.time()}, {{{added}}}, "{key}", {place}]\n'.encode()
        with suppress(OSError):
            status = self._write(line)
            if not status.st_nlink:  # another process absorbed and unlinked the file just now
                self._write(line)
            self._flush_at_exit()
            if status.st_size % _BACKLOG_BYTES < len(line) < status.st_size:
                self.flush()

    def _path(self) -> str:
        return f"{self._store.root}/{BUCKET}/uses/{self._name}-{os.getpid()}"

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
        if not self._needs_flush:
            self._needs_flush = True
            atexit.register(self._flush_if_due)

    def _flush_if_due(self) -> None:
        """Flush if this process has stored anything, or if logs are piling up.

        A run that only hits otherwise leaves its log to the next reader of the index, which spares
        it the import of SQLite and a wait for its lock.
        """
        waiting = 0
        with suppress(OSError):
            waiting = len(os.listdir(f"{self._store.root}/{BUCKET}/uses"))
        if self._published or waiting > _MOST_WAITING_LOGS:
            self.flush()

    def abandon(self) -> None:
        """Skip the flush at exit, and leave the log for the next process to absorb."""
        atexit.unregister(self._flush_if_due)

    def flush_periodically(self) -> None:
        """Flush all processes' logs, unless this method did so less than a second ago.

        The service calls this before it consults the index about a miss.
        """
        with self._flushing:
            if time.monotonic() > self._next_flush:
                self.flush(even_if_idle=True)
                self._next_flush = time.monotonic() + _FLUSH_SECONDS

    def flush(self, even_if_idle: bool = False) -> None:
        """Move the entries that this process published, and all processes' logs, into the index.

        Do nothing if this log has had no event since its last flush, unless `even_if_idle`. If the
        index is unavailable, everything stays on disk for the next process.
        """
        if not (self._needs_flush or even_if_idle):
            return
        from kcache.store import database, usage_reader  # SQLite is not needed for a hit
        from kcache.store.old_formats import index as old_index

        self._needs_flush, store = False, self._store
        atexit.unregister(self._flush_if_due)
        published, self._published = self._published, []
        for _ in range(2):
            try:
                db = database.open_shared(store, _LOCK_SECONDS)
                with closing(db), database.transaction(db):
                    for address in published:
                        database.refresh(db, store, address)
                    if old_index.is_waiting(store):
                        old_index.take_over(db, store, remove=True)
                    usage_reader.catch_up(db, store, remove=True)
            except database.FAILURES as error:
                log.debug("the index was not updated: %s", error)
                if not database.is_corrupt(error):
                    return
                database.discard(store)
            except KcacheError:  # the store is behind a link, so no process will read the log
                with suppress(OSError):
                    os.unlink(self._path())
                return
            else:
                for address in published:
                    store.clear_pending(address)
                return


def _program() -> str:
    """Return 16 hex digits that identify the command line, ignoring folders and digits in it."""
    words = " ".join(word.rpartition("/")[2] for word in caller.command())
    return content_digest(re.sub("[0-9]", "", words).encode(errors="replace"))[:16]
