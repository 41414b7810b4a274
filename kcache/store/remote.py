"""Fetch entries from and push them to an object store, at `PREFIX/v1/REQUEST/KEY`."""

import os
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from kcache.model import entryfile
from kcache.model.entry import Entry
from kcache.store.files import BUCKET, DIGEST, SHARDS, Address, Store
from kcache.util.errors import DamagedError, KcacheError
from kcache.util.logs import log

if TYPE_CHECKING:
    from obstore.store import ObjectStore


_UPLOADS_AT_ONCE = 16
_PUSH_TIMEOUT_FACTOR = 6  # an upload's timeout, as a multiple of a fetch's
_CANDIDATES = 64  # the most entries to fetch for one request, newest first


class Pushed(NamedTuple):
    """What a push did: how many entries it uploaded, and how many the remote already had."""

    pushed: int
    present: int
    pushed_bytes: int
    damaged: int  # local entries that were skipped because they are damaged


class Remote:
    """An S3 bucket or a folder of entries.

    obstore does not survive a fork, so a user's program must never hold a `Remote`.
    """

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url
        self._timeout = timeout
        self._lock = threading.Lock()
        self._client: ObjectStore | None = None
        self.failure = ""  # the first error; after it, nothing more is fetched
        self._warned_of_damage = False
        self._slow_seconds = 0.0
        self._slow_until = 0.0

    def entries(self, request: str) -> Iterator[Entry]:
        """Download and yield the intact entries for a request's digest, newest first.

        An error or a timeout sets `failure` instead of raising. From then on, this yields nothing
        for any request, so that a broken remote delays only one lookup.
        """
        if self.failure:
            return
        try:
            with self._within_time_limit():
                listed = self._connect().list(f"{BUCKET}/{request}/").collect()
            for item in sorted(listed, key=lambda item: item["last_modified"])[::-1][:_CANDIDATES]:
                if entry := self._download(item["path"], item["size"], request):
                    yield entry
        except Exception as error:  # obstore raises errors of its own and of Python's
            self.failure = self.failure or self._described(error)

    def _download(self, path: str, size: int, request: str) -> Entry | None:
        key = path.rpartition("/")[2]
        if self.failure or not DIGEST.fullmatch(key) or size > entryfile.MAX_BYTES:
            return None
        try:
            with self._within_time_limit():
                data = bytes(self._connect().get(path).bytes())
            entry = entryfile.decode_foreign(data, key)
            if entry.request_digest != request:
                raise DamagedError("filed under another request")
        except FileNotFoundError:
            return None
        except DamagedError as error:
            if not self._warned_of_damage:
                self._warned_of_damage = True
                log.warning("ignoring %s/%s (%s); delete it and push again", self.url, path, error)
            return None
        return entry

    @contextmanager
    def _within_time_limit(self) -> Iterator[None]:
        """Time the block. Raise TimeoutError before it if earlier slow calls add up to the timeout.

        A call is slow if it takes over a tenth of the timeout. Without this shared limit, a slow
        remote could delay every kernel in turn.
        """
        if self._slow_seconds > self._timeout:
            raise TimeoutError("it is too slow")
        started = time.monotonic()
        yield
        with self._lock:
            if (now := time.monotonic()) - started > self._timeout / 10:
                self._slow_seconds += now - max(started, self._slow_until)
                self._slow_until = now

    def check(self) -> None:
        """Raise KcacheError unless the remote answers."""
        with self._as_kcache_error():
            self._connect().list(f"{BUCKET}/{'0' * 64}/").collect()

    def push(self, store: Store) -> Pushed:
        """Upload the store's intact entries that the remote lacks. Raise KcacheError on failure."""

        def upload(address: Address) -> int:
            """Upload an entry. Return its size, or 0 if it is gone, or -1 if it is damaged."""
            with suppress(DamagedError):
                if entry := store.read(address):
                    client.put(_path(address), entry.file)
                return len(entry.file) if entry else 0
            return -1

        sent: list[int] = []
        present = 0
        with self._as_kcache_error(), ThreadPoolExecutor(_UPLOADS_AT_ONCE) as threads:
            if self.url.startswith("file://"):
                os.makedirs(self.url.removeprefix("file://"), exist_ok=True)
            pages = self._connect().list(f"{BUCKET}/", chunk_size=1000)
            there = {item["path"] for page in pages for item in page}
            # A failed fetch only costs a compile, but a failed upload is final. It gets more time.
            client = _client(self.url, _PUSH_TIMEOUT_FACTOR * self._timeout, retries=5)
            missing = []
            for address in (address for shard in SHARDS for address in store.scan(shard)):
                if _path(address) in there:
                    present += 1
                else:
                    missing.append(address)
            # The first goes alone, because a new bucket may stall on many uploads at once.
            sent += map(upload, missing[:1])
            for start in range(1, len(missing), 1000):
                sent += threads.map(upload, missing[start : start + 1000])
        sizes = [size for size in sent if size > 0]
        return Pushed(len(sizes), present, sum(sizes), sent.count(-1))

    @contextmanager
    def _as_kcache_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise KcacheError(self._described(error)) from None

    def _connect(self) -> "ObjectStore":
        with self._lock:
            self._client = self._client or _client(self.url, self._timeout, retries=2)
            return self._client

    def _described(self, error: Exception) -> str:
        """Return an error as one line, without the keys and signatures that servers echo."""
        if isinstance(error, ImportError):
            return f"{self.url} needs the remote extra, as in: pip install '.[remote]'"
        message = str(error)
        code = re.search(r"(?<=<Code>)\w+|TimedOut|ConnectionRefused|ConnectionReset", message)
        message = message.partition("\n")[0].partition("<")[0].rstrip(": ")
        message = re.sub(r"(https?://)(?:[^\s/]*@)?([^\s/]*)\S*", r"\1\2", message)
        for name, value in os.environ.items():
            if re.fullmatch(r"AWS_.*(KEY|SECRET|TOKEN).*", name) and value:
                message = message.replace(value, f"${name}")
        return f"can't use the remote {self.url}: {message}" + (f" ({code[0]})" if code else "")


def _path(address: Address) -> str:
    return f"{BUCKET}/{address.request}/{address.key}"


def _client(url: str, timeout: float, retries: int) -> "ObjectStore":
    from obstore.store import LocalStore, S3Store

    if url.startswith("file://"):
        if not os.path.isdir(folder := url.removeprefix("file://")):
            raise OSError("there is no such folder; `kcache push` makes it")
        return LocalStore(folder)
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    endpoint = next(filter(None, map(os.environ.get, names)), "")
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    limit, pause = timedelta(seconds=timeout), timedelta(seconds=0.1)
    return S3Store(
        bucket,
        prefix=prefix.strip("/") or None,
        config={"endpoint": endpoint} if endpoint else {},
        client_options={
            "timeout": limit,
            "connect_timeout": limit,
            "allow_http": endpoint.startswith("http://"),
        },
        retry_config={
            "max_retries": retries,
            "retry_timeout": limit / 2,  # so a request that timed out is not made again
            "backoff": {"init_backoff": pause, "max_backoff": 5 * pause, "base": 2},
        },
    )
