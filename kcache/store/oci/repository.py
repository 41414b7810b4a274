"""The calls to one repository of a container registry.

oras finds Docker's logins and answers a registry's challenges. Its own calls have no time limit,
and retry a dead registry for two minutes, so these use its session directly.
"""

import hashlib
import ipaddress
import json
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests
from oras.auth.token import TokenAuth
from oras.auth.utils import get_basic_auth
from oras.logger import logger as oras_logger
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from kcache.store.storage import RemoteError, paced
from kcache.store.transfer import AT_ONCE, TIMEOUT_FACTOR
from kcache.util import text
from kcache.util.blobs import CHUNK_BYTES, Blob
from kcache.util.errors import DamagedError, KcacheError, UsageError

MANIFEST = "application/vnd.oci.image.manifest.v1+json"

# An index is asked for too, or a registry would deny that its tag is taken.
_ACCEPTED = (
    f"{MANIFEST}, application/vnd.docker.distribution.manifest.v2+json,"
    " application/vnd.oci.image.index.v1+json,"
    " application/vnd.docker.distribution.manifest.list.v2+json"
)
_MAX_JSON_BYTES = 4 << 20  # what registries allow a manifest
_MOST_PAGES = 1000
_DOCKER_HUB = ("docker.io", "registry-1.docker.io", "https://index.docker.io/v1/")


def _is_loopback(url: str) -> bool:
    with suppress(ValueError):
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


class _Adapter(HTTPAdapter):
    """Gives each request a time limit, and keeps plain HTTP to loopback, also in a redirect."""

    def __init__(self, timeout: float) -> None:
        retries = Retry(
            total=2,
            read=False,
            status_forcelist=(429, 500, 502, 503, 504),
            backoff_factor=0.2,
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        super().__init__(pool_maxsize=AT_ONCE, max_retries=retries)
        self._timeout = timeout

    def send(self, request: Any, *args: Any, **options: Any) -> requests.Response:
        if request.url.startswith("http:") and not _is_loopback(request.url):
            raise OSError(f"it leads to {urlsplit(request.url).hostname} over plain HTTP")
        options["timeout"] = options.get("timeout") or self._timeout
        return super().send(request, *args, **options)


class _Login(TokenAuth):
    """What `docker login` has left for a host, as a password or in a credential helper."""

    def __init__(self, host: str, session: requests.Session, timeout: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.session, self._tls_verify = session, True
        folder = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
        self._path, self._host = f"{folder}/config.json", host
        self._patience = TIMEOUT_FACTOR * timeout
        self.is_known = False
        oras_logger.log_handler.clear()  # it would print what the errors here say

    def answer(self, challenge: requests.Response) -> str:
        """Return the value of an Authorization header that meets a challenge, or ""."""
        self.is_known = self.is_known or self._load()
        if challenge.headers.get("WWW-Authenticate", "").lower().startswith("basic"):
            return f"Basic {self._basic_auth}" if self.is_known else ""
        return str(
            self.authenticate_request(challenge, {}, refresh=True)[0].get("Authorization", "")
        )

    def _get_auth_from_creds_store(self, suffix: str, hostname: str) -> str | None:
        """Ask a credential helper, as oras does, but with a time limit."""
        command = [f"docker-credential-{suffix}", "get"]
        try:
            done = subprocess.run(
                command, input=hostname.encode(), capture_output=True, timeout=self._patience
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            why = getattr(error, "strerror", "it does not answer")
            raise KcacheError(f"can't use {command[0]}, which {self._path} names: {why}") from None
        if done.returncode:  # it has no login for this host
            return None
        login = json.loads(done.stdout)
        return str(get_basic_auth(login["Username"], login["Secret"]))

    def _load(self) -> bool:
        try:
            if os.path.exists(self._path):
                self._auth_config = json.loads(text.read(self._path))
            names = _DOCKER_HUB[::-1] if self._host in _DOCKER_HUB else ()
            return any(map(self._load_auth, (*names, self._host, f"https://{self._host}")))
        except (ValueError, AttributeError, LookupError):
            raise KcacheError(f"{self._path} or its credential helper is malformed") from None


class _Body:
    """An upload with a known length, which can be sent again after a challenge."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob

    def __len__(self) -> int:
        return self._blob.size

    def __iter__(self) -> Iterator[bytes]:
        return self._blob.chunks()


def digest_of(blob: Blob) -> str:
    return f"sha256:{blob.sha256().hex()}"


class Repository:
    """The repository at oci://HOST/NAME. Every method raises RemoteError if the registry fails."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        self._host, _, name = url.removeprefix("oci://").partition("/")
        server = _DOCKER_HUB[1] if self._host == _DOCKER_HUB[0] else self._host
        self._base = f"{'http' if _is_loopback(url) else 'https'}://{server}/v2/{name}/"
        self._session = requests.Session()
        self._session.auth = lambda request: request  # or ~/.netrc would replace the login
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, _Adapter(timeout))
        self._login, self._authorization = _Login(self._host, self._session, timeout), ""

    def tags(self) -> list[str]:
        tags: list[str] = []
        page = "tags/list"
        with self._as_remote_error():
            for _ in range(_MOST_PAGES):
                if (response := self._request("GET", page)) is None:
                    break
                tags += map(str, json.loads(self._read(response))["tags"] or ())
                if not (page := response.links.get("next", {}).get("url", "")):
                    break
        return tags

    def manifest(self, tag: str) -> bytes | None:
        with self._as_remote_error():
            response = self._request("GET", f"manifests/{tag}", {"Accept": _ACCEPTED})
            return None if response is None else self._read(response)

    def blob(self, digest: str, size: int) -> Iterator[bytes]:
        """Yield a blob's bytes as they arrive, and then raise DamagedError if they were wrong."""
        sha, patience = hashlib.sha256(), TIMEOUT_FACTOR * self._timeout
        with self._as_remote_error():
            if (response := self._request("GET", f"blobs/{digest}", timeout=patience)) is None:
                raise DamagedError("the registry lacks one of its layers; push it again")
            for chunk in self._chunks(response, patience):
                if (size := size - len(chunk)) < 0:
                    break
                sha.update(chunk)
                yield chunk
        if size or f"sha256:{sha.hexdigest()}" != digest:
            raise DamagedError("one of its layers is cut short or altered")

    def upload(self, blob: Blob, digest: str) -> bool:
        """Upload a blob unless the repository has it, and return whether that was done."""
        with self._as_remote_error():
            if (size := self._size_of(digest)) in (blob.size, -1):
                return False
            started = self._required("POST", "blobs/uploads/")
            self._required(
                "PUT",
                urljoin(started.url, started.headers["Location"]),
                {"Content-Type": "application/octet-stream"},
                params={"digest": digest},
                data=_Body(blob),
                timeout=TIMEOUT_FACTOR * self._timeout,
            )
            if size is not None and self._size_of(digest) != blob.size:
                raise OSError(f"its copy of the blob {digest} is damaged; have that deleted")
        return True

    def _size_of(self, digest: str) -> int | None:
        """Return a blob's size: None if the repository lacks it, or -1 if it does not say."""
        found = self._request("HEAD", f"blobs/{digest}", {"Accept-Encoding": "identity"})
        return None if found is None else int(found.headers.get("Content-Length", -1))

    def put_manifest(self, tag: str, manifest: bytes) -> None:
        with self._as_remote_error():
            self._required("PUT", f"manifests/{tag}", {"Content-Type": MANIFEST}, data=manifest)

    def _required(self, *args: Any, **options: Any) -> requests.Response:
        if (response := self._request(*args, **options)) is None:
            raise OSError("it has no such repository, or is no registry")
        return response

    def _request(
        self, method: str, path: str, headers: dict[str, str] | None = None, **options: Any
    ) -> requests.Response | None:
        """Send a request, and again if it needs a login. Return None for the status 404."""
        url = urljoin(self._base, path)

        def send() -> requests.Response:
            is_trusted = self._authorization and urlsplit(url)[:2] == urlsplit(self._base)[:2]
            login = {"Authorization": self._authorization} if is_trusted else {}
            sent = {**(headers or {}), **login}
            return self._session.request(method, url, headers=sent, stream=True, **options)

        if (response := send()).status_code == 401 and (answer := self._login.answer(response)):
            self._authorization = answer
            response = send()
        if response.status_code in (401, 403):
            what = "refuses this login" if self._login.is_known else "needs a login"
            raise OSError(
                f"it {what} ({response.status_code}); `docker login {self._host}` sets one"
            )
        if response.status_code == 404:
            if "html" in response.headers.get("Content-Type", "") and method == "GET":
                raise ValueError  # a registry would name the error in JSON
            return None
        if not response.ok:
            codes = re.findall(rb'"code": ?"(\w+)"', self._read(response))
            raise OSError(f"it answers {response.status_code} {b' '.join(codes).decode()}".strip())
        return response

    def _chunks(self, response: requests.Response, timeout: float) -> Iterator[bytes]:
        with response:
            yield from paced(iter(lambda: response.raw.read1(CHUNK_BYTES, True), b""), timeout)

    def _read(self, response: requests.Response) -> bytes:
        data = bytearray()
        for chunk in self._chunks(response, self._timeout):
            data += chunk
            if len(data) > _MAX_JSON_BYTES:
                raise OSError(f"its answer is over {_MAX_JSON_BYTES >> 20} MiB")
        return bytes(data)

    @contextmanager
    def _as_remote_error(self) -> Iterator[None]:
        try:
            yield
        except (DamagedError, UsageError):
            raise
        except Exception as error:  # requests and urllib3 raise errors of their own and of Python's
            raise RemoteError(f"can't use the remote {self._url}: {_cause(error)}") from None


def _cause(error: BaseException) -> str:
    """Return the first cause of an error. The later ones repeat URLs, which may hold a token."""
    if isinstance(error, KcacheError):
        return str(error)
    if isinstance(error, ValueError | LookupError | TypeError) and not isinstance(error, OSError):
        return "its answer is not a registry's"
    while earlier := error.__cause__ or error.__context__:
        error = earlier
    return getattr(error, "strerror", None) or re.sub(r"\?\S+", "", str(error))
