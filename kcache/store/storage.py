"""One small interface to S3, Google Cloud Storage, Azure Blob Storage or a folder, via obstore."""

import json
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from kcache.util.blobs import Blob
from kcache.util.errors import KcacheError

if TYPE_CHECKING:
    from obstore.store import ObjectStore

PART_BYTES = 5 << 20  # a larger object is uploaded in parts; S3 takes none that is smaller

_PARTS_AT_ONCE = 8
_SLOWEST_BYTES_PER_SECOND = 10_000  # a download that is slower counts as stalled
_LONGEST_DOWNLOAD_SECONDS = 86400
# The variables that name a server other than the provider's own. It may then be plain HTTP.
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
}
_SECRET = re.compile(
    r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|PASSWORD|CONNECTION).*|IDENTITY_HEADER"
)

_uploading = threading.Lock()


class RemoteError(KcacheError):
    """The remote can't be reached, or has refused a request. The message holds no credential."""


class Item(NamedTuple):
    """One object of a listing."""

    path: str
    size: int
    modified: float


class Storage:
    """The objects below a URL. Safe for threads. Every method raises RemoteError on failure.

    obstore does not survive a fork, so a user's program must never hold a `Storage`.
    """

    def __init__(self, url: str, timeout: float, retries: int) -> None:
        """`timeout` limits a request, or for a download and a large upload, each part of it."""
        self._url, self._timeout = url, timeout
        with self._as_remote_error():
            self._objects = _connect(url, timeout, retries, timeout)
            self._downloads = _connect(url, timeout, retries, _LONGEST_DOWNLOAD_SECONDS)

    def list(self, folder: str) -> list[Item]:
        with self._as_remote_error():
            pages = self._objects.list(f"{folder}/", chunk_size=1000)
            items = (item for page in pages for item in page)
            return [Item(x["path"], x["size"], x["last_modified"].timestamp()) for x in items]

    def stream(self, path: str, limit: int) -> Iterator[bytes] | None:
        """Return an object's bytes as they arrive, or None if it is absent.

        An object of over `limit` bytes is returned empty.
        """
        with self._as_remote_error(), suppress(FileNotFoundError):
            found = self._downloads.get(path)
            return self._chunks(found.stream(1) if found.meta["size"] <= limit else ())
        return None

    def _chunks(self, body: Iterable[bytes]) -> Iterator[bytes]:
        with self._as_remote_error():
            yield from paced(map(bytes, body), self._timeout)

    def get(self, path: str, limit: int) -> bytes | None:
        """Return a whole object, as `stream` finds it."""
        return None if (chunks := self.stream(path, limit)) is None else b"".join(chunks)

    def put(self, path: str, file: Blob) -> None:
        """Write an object, or replace it. Readers never see a part of it."""
        # Large objects take turns, so that each of their parts gets enough of a slow link.
        with self._as_remote_error(), _uploading if file.size > PART_BYTES else nullcontext():
            data = file.chunks() if file.size > PART_BYTES else file.read()
            self._objects.put(path, data, chunk_size=PART_BYTES, max_concurrency=_PARTS_AT_ONCE)

    def create(self, path: str, file: Blob) -> bool:
        """Write an object only if it is absent, and return whether that was done.

        It is not done if the object is large, or if the server has no conditional writes. obstore
        has no error type for the latter, so the caller's next request must tell it from a failure.
        """
        from obstore.exceptions import AlreadyExistsError, GenericError, NotSupportedError

        with self._as_remote_error(), suppress(AlreadyExistsError, GenericError, NotSupportedError):
            return file.size <= PART_BYTES and bool(
                self._objects.put(path, file.read(), mode="create")
            )
        return False

    @contextmanager
    def _as_remote_error(self) -> Iterator[None]:
        try:
            yield
        except ImportError:
            raise needs_the_extra(self._url) from None
        except Exception as error:  # obstore raises errors of its own and of Python's
            raise RemoteError(f"can't use the remote {self._url}: {_redacted(error)}") from None


def paced(chunks: Iterable[bytes], timeout: float) -> Iterator[bytes]:
    """Pass a download on. Raise TimeoutError once it is `timeout` behind the slowest pace."""
    deadline = time.monotonic() + timeout
    for chunk in chunks:
        deadline += len(chunk) / _SLOWEST_BYTES_PER_SECOND
        if time.monotonic() > deadline:
            raise TimeoutError("it is too slow")
        yield chunk


def needs_the_extra(url: str) -> RemoteError:
    return RemoteError(f"{url} needs the remote extra, as in: pip install '.[remote]'")


def _redacted(error: Exception) -> str:
    """Return an error as one line, without the keys and signatures that servers echo."""
    message = str(error)
    code = re.search(r"(?<=<Code>)\w+|TimedOut|ConnectionRefused|ConnectionReset", message)
    for name, value in os.environ.items():
        for secret in _parts(value) if _SECRET.fullmatch(name) else ():
            message = message.replace(secret, f"${name}")
    message = message.partition("\n")[0].partition("<")[0].rstrip(": ")
    message = re.sub(r"(https?://)(?:[^\s/]*@)?([^\s/?]*)\S*", r"\1\2", message)
    return message + (f" ({code[0]})" if code else "")


def _parts(credential: str) -> list[str]:
    """Return a credential, and the longer values in it: those of a JSON key file or a SAS token."""
    values = [unquote(pair.partition("=")[2]) for pair in re.split("[&;]", credential)]
    with suppress(ValueError, AttributeError):
        values += map(str, json.loads(credential).values())
    return [credential, *(value for value in values if len(value) >= 8)] if credential else []


def _connect(url: str, timeout: float, retries: int, request_timeout: float) -> "ObjectStore":
    from obstore.store import AzureStore, GCSStore, LocalStore, S3Store

    scheme, _, location = url.partition("://")
    if scheme == "file":
        if not os.path.isdir(location):
            raise OSError("there is no such folder; `kcache push` makes it")
        return LocalStore(location)
    endpoint = next(filter(None, map(os.environ.get, _ENDPOINTS[scheme])), "")
    bucket, _, prefix = location.partition("/")
    limit, pause = timedelta(seconds=timeout), timedelta(seconds=0.1)
    options: dict[str, Any] = {
        "prefix": prefix.strip("/") or None,
        "config": {"endpoint": endpoint} if endpoint and scheme == "s3" else {},
        "client_options": {
            "timeout": timedelta(seconds=request_timeout),
            "read_timeout": limit,
            "connect_timeout": limit,
            "allow_http": endpoint.startswith("http://"),
        },
        "retry_config": {
            "max_retries": retries,
            "retry_timeout": limit / 2,  # so a request that timed out is not made again
            "backoff": {"init_backoff": pause, "max_backoff": 5 * pause, "base": 2},
        },
    }
    store: ObjectStore = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}[scheme](
        bucket, **options
    )
    return store
