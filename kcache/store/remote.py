"""Look files up in a remote, for a program or a build that must not be kept waiting.

    PREFIX/BUCKET/REQUEST/KEY            an entry, in the bucket of its format
    PREFIX/BUCKET/REQUEST/KEY.CHECKSUM   another build of it, or a large one
    PREFIX/releases-v1/NAME.release      a release's document

object_transfer.py has `push` and `pull`.
"""

import io
import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from kcache.model.entry import BUCKET, Entry
from kcache.model.entryfile import MAX_BYTES
from kcache.store import releases
from kcache.store.files import Address, decode_foreign
from kcache.store.folder import BUCKETS
from kcache.store.releases import Release
from kcache.store.signing import Trust
from kcache.store.storage import Item, RemoteError, Storage
from kcache.util import blobs
from kcache.util.errors import DamagedError, KcacheError
from kcache.util.logs import Warnings

_CANDIDATES = 64  # the most files to fetch for one request, newest first
_DOCUMENTS_AT_ONCE = 16
_LISTING_PAUSE_SECONDS = 0.5
_MODEST_BYTES_PER_SECOND = 100_000
_FILE = re.compile(r".*/([0-9a-f]{64})(\.[0-9a-f]{64})?")
_HOST_CODE = "it is code for the host, which needs `kcache pull`, or a signature and trusted_keys"


class Remote:
    """A remote as lookups use it: its failures cost one wait, and are not raised."""

    def __init__(self, url: str, timeout: float, trust: Trust) -> None:
        self.url = url
        self.failure = ""  # the first error; after it, nothing more is fetched
        self._timeout = timeout
        self._trust = trust
        self._lock = threading.Lock()
        self._storage: Storage | None = None
        self._warnings = Warnings()
        self._slow_seconds = 0.0
        self._slow_until = 0.0
        self._received = 0  # bytes
        self._reading_releases = threading.Lock()
        self._unread: list[Item] = []  # release documents, newest first
        self._listed: set[Item] = set()
        self._listed_at = -math.inf
        self._trusted: list[Release] = []
        self._refusal = ""  # why the newest untrusted release is not trusted

    def files(
        self,
        request: str,
        on_progress: Callable[[], None],
        is_wanted: Callable[[str], bool] = bool,
    ) -> Iterator[Entry]:
        """Download and yield the intact and trusted files for a request's digest, newest first.

        `is_wanted` selects among their keys. Host code is yielded only if it is signed.

        An error or a timeout sets `failure` instead of raising. From then on, this yields nothing
        for any request, so that a broken remote delays only one lookup.
        """
        if self.failure:
            return
        try:
            with self._within_time_limit(), ThreadPoolExecutor(len(BUCKETS)) as threads:
                pages = threads.map(self._connect().list, (f"{x}/{request}" for x in BUCKETS))
                listed = [item for page in pages for item in page]
            untrusted = []
            named = ((item, _FILE.fullmatch(item.path)) for item in _newest_first(listed))
            wanted = [(item, name[1]) for item, name in named if name and is_wanted(name[1])]
            for item, key in wanted[:_CANDIDATES]:
                if not (entry := self._download(item, Address(request, key), on_progress)):
                    continue
                if self._is_signed(entry) if self._trust else not entry.is_host_code:
                    yield entry
                else:
                    untrusted.append(item.path)
            if untrusted:  # only now, since the caller stops at a file that it can use
                why = f"no trusted release lists it{self._refusal}" if self._trust else _HOST_CODE
                self._warnings.once(f"ignoring {self.url}/{untrusted[0]}: {why}", "untrusted")
        except RemoteError as error:
            self.failure = self.failure or str(error)

    def _download(
        self, item: Item, address: Address, on_progress: Callable[[], None]
    ) -> Entry | None:
        if self.failure or item.size > MAX_BYTES:
            return None
        data = io.BytesIO()
        with self._within_time_limit():
            if (chunks := self._connect().stream(item.path, MAX_BYTES)) is None:
                return None
            for chunk in chunks:
                self._received += data.write(chunk)
                on_progress()
        try:
            return decode_foreign(blobs.of(data.getvalue()), address.key, address.request)
        except DamagedError as error:
            warning = f"ignoring {self.url}/{item.path} ({error}); delete it and push again"
            self._warnings.once(warning, "damaged")
            return None

    def _is_signed(self, entry: Entry) -> bool:
        """Return whether a trusted release lists the file. Read no more documents than it takes."""
        with self._reading_releases:
            while not any(release.lists(entry) for release in self._trusted):
                if not (self._unread or self._list_releases()):
                    return False
                with self._within_time_limit(), ThreadPoolExecutor(_DOCUMENTS_AT_ONCE) as threads:
                    read = threads.map(self._release, self._unread[:_DOCUMENTS_AT_ONCE])
                    self._trusted += filter(None, read)
                del self._unread[:_DOCUMENTS_AT_ONCE]
        return True

    def _list_releases(self) -> bool:
        """Look for documents that are new since the last time, and return whether there are any."""
        if time.monotonic() - self._listed_at > _LISTING_PAUSE_SECONDS:
            with self._within_time_limit():
                items = self._connect().list(releases.FOLDER)
            self._listed_at = time.monotonic()
            self._unread = _newest_first([item for item in items if item not in self._listed])
            self._listed.update(items)
        return bool(self._unread)

    def _release(self, item: Item) -> Release | None:
        data = self._connect().get(item.path, releases.MAX_BYTES)
        self._received += len(data or b"")
        try:
            self._trust.check(release := releases.decode(data or b""))
        except KcacheError as error:
            self._refusal = self._refusal or f"; {item.path} is refused: {error}"
            return None
        return release

    @contextmanager
    def _within_time_limit(self) -> Iterator[None]:
        """Time the block. Raise RemoteError before it if earlier slow calls add up to the timeout.

        A call is slow if it takes over a tenth of the timeout. Without this shared limit, a slow
        remote could delay every kernel in turn. The time that the downloaded bytes would take on a
        modest link does not count, so a large file does not make a remote slow.
        """
        if self._slow_seconds - self._received / _MODEST_BYTES_PER_SECOND > self._timeout:
            raise RemoteError(f"can't use the remote {self.url}: it is too slow")
        started = time.monotonic()
        yield
        with self._lock:
            if (now := time.monotonic()) - started > self._timeout / 10:
                self._slow_seconds += now - max(started, self._slow_until)
                self._slow_until = now

    def check(self) -> None:
        """Raise RemoteError unless the remote answers."""
        self._connect().list(f"{BUCKET}/{'0' * 64}")

    def _connect(self) -> Storage:
        with self._lock:
            self._storage = self._storage or Storage(self.url, self._timeout, retries=2)
            return self._storage


def _newest_first(items: list[Item]) -> list[Item]:
    return sorted(items, key=lambda item: -item.modified)
