"""What `push`, `pull`, `list --remote` and `diff` need of a remote, whichever kind it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from kcache.model.entry import Entry
from kcache.store import releases
from kcache.store.files import Address, Store, decode_foreign
from kcache.store.releases import Release
from kcache.util.blobs import Blob
from kcache.util.errors import DamagedError, KcacheError, NewerFormatError, suggestion
from kcache.util.logs import log

AT_ONCE = 16
TIMEOUT_FACTOR = 6  # a failed lookup only costs a compile, but a failed transfer is final


class Pushed(NamedTuple):
    """What a push did: how many entries it uploaded, and how many the remote already had."""

    pushed: int
    present: int
    pushed_bytes: int
    damaged: int  # local entries that were skipped because they are damaged
    digest: str = ""  # of the image, in a registry


class NoReleaseError(DamagedError):
    """A remote has something else under a release's name, such as another image."""


class Transfer(ABC):
    """One command's use of a remote. Its methods raise KcacheError on any failure."""

    def __init__(self, url: str) -> None:
        self.url = url

    @abstractmethod
    def names(self) -> list[str]:
        """Return the names under which the remote may have releases."""

    @abstractmethod
    def _document(self, name: str) -> bytes | None:
        """Download the release file of a name, or return None if there is none."""

    @abstractmethod
    def size(self, release: Release) -> int:
        """Return the bytes of the entries of a release that `release` has returned."""

    @abstractmethod
    def files(self, release: Release, store: Store) -> Iterator[Entry]:
        """Yield each entry that a release lists, from `store` or else the remote.

        Raise DamagedError if the remote lacks a file, or has other bytes in its place. Only the end
        shows that all is well.
        """

    @abstractmethod
    def push(self, release: Release, read: Callable[[Address], Entry], force: bool) -> Pushed:
        """Upload a release, so that nobody sees half of it.

        `read` returns the entry at an address. Unless `force` is set, refuse to replace anything
        else of that name.
        """

    def release(self, name: str) -> Release:
        """Download a release's document. Raise DamagedError if it is bad."""
        if (data := self._document(name)) is None:
            known = self.names()
            hint = suggestion(name, known[-20:]) if known else "`kcache push --pin NAME` makes one"
            raise KcacheError(f"{self.url} has no release {name!r}; {hint}")
        if not data:
            raise DamagedError(f"its document is empty, or over {releases.MAX_BYTES >> 20} MiB")
        if (release := releases.decode(data)).name != name:
            raise DamagedError(f"its document is that of {release.name!r}")
        return release

    def releases(self, names: list[str]) -> Iterator[Release]:
        """Yield the releases of these names. Warn of a damaged one, and skip what is no release."""

        def read(name: str) -> Release | None:
            try:
                return self.release(name)
            except DamagedError as error:
                if not isinstance(error, NoReleaseError):
                    log.warning("the release %r can't be pulled: %s", name, error)
                return None

        with ThreadPoolExecutor(AT_ONCE) as threads:
            for start in range(0, len(names), AT_ONCE):
                yield from filter(None, threads.map(read, names[start : start + AT_ONCE]))

    def _check_name_is_free(self, release: Release, force: bool) -> None:
        """Raise KcacheError if a push would lose what has the release's name, and is not forced."""
        if not force and (problem := self._rival(release)):
            remedy = "choose another name, or replace it with --force"
            raise KcacheError(f"{self.url} has {problem}; {remedy}")

    def _rival(self, release: Release) -> str:
        try:
            if not ((data := self._document(release.name)) and releases.is_intact(data)):
                return ""
            other = releases.decode(data)
        except NewerFormatError:
            return f"a release {release.name!r} of a later kcache"
        except NoReleaseError:
            return f"an image {release.name!r} that is no release"
        except DamagedError:
            return ""
        if other.signature and not release.signature:
            return f"a signed release {other.name!r}, and this one is unsigned"
        if other.name == release.name and other.document != release.document:
            return f"a release {other.name!r} with other files"
        if other.signature and other.signer != release.signer:
            return f"a release {other.name!r} that another key has signed"
        return ""


def stored_builds(store: Store, address: Address, checksum: str) -> Iterator[Blob]:
    """Yield the store's files of an entry that claim this checksum."""
    for build in store.builds(address):
        with suppress(OSError, DamagedError):
            if store.checksum(build) == checksum and (file := store.open(build)):
                yield file


def first_listed(release: Release, address: Address, files: Iterable[Blob]) -> Entry | None:
    """Return the first of the files that is intact, and is the release's entry at `address`."""
    for file in files:
        with suppress(DamagedError):
            if release.lists(entry := decode_foreign(file, address.key)):
                return entry
    return None


def scratch_folder(store: Store) -> str | None:
    """Return the folder in which a download waits: the store's, since /tmp may be in memory."""
    with suppress(OSError):
        store.make_folder(folder := f"{store.shared}/tmp")
        with store.temporary([]):
            return folder
    return None


def unusable(address: Address, problem: str) -> DamagedError:
    return DamagedError(f"its entry {address.key[:12]} is {problem}; push it again")
