"""Choose the files to export or push, make a release of them, and add one to the store."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from kcache.admin import program_data, queries
from kcache.cache.lookup import Stores
from kcache.model.entry import Entry
from kcache.model.entryfile import checksum
from kcache.settings import REMOTES, Settings
from kcache.store import eviction, pins, releases, signing, staging, storage
from kcache.store.bundle import Bundle
from kcache.store.files import Address
from kcache.store.object_transfer import ObjectTransfer
from kcache.store.releases import Release
from kcache.store.transfer import Transfer
from kcache.util import units
from kcache.util.errors import DamagedError, KcacheError, UntrustedError, UsageError
from kcache.util.logs import log


class Selection:
    """The files of the store and its layers that match a pattern, targets and a pin."""

    def __init__(
        self, stores: Stores, pattern: str | None, arch: Sequence[str], pin: str | None
    ) -> None:
        """Raise KcacheError if nothing matches, or if `pin` is the only filter and is not whole."""
        self._stores = stores
        rows = queries.rows(stores, pattern, arch, "name", pin=pin)
        self._files = sorted({row.address for row in rows}, key=lambda address: address.key)
        if pin is not None and not pattern and not arch:
            pinned = stores.pin(pin)
            if not pinned.intact:
                raise KcacheError(f"the pin {pin!r} is damaged; make it again with `warm --pin`")
            if lost := len(pinned.keys - {address.key for address in self._files}):
                lacking = units.count(lost, "entry")
                raise KcacheError(f"the store lacks {lacking} of the pin; warm it again")
        if not self._files:
            raise KcacheError(f"no entry matches, so nothing was written; {queries.LIST_HINT}")
        self._is_whole_pin = not pattern and not arch
        self._release: Release | None = None

    def __len__(self) -> int:
        return len(self._files)

    def __iter__(self) -> Iterator[Entry]:
        return map(self.read, self._files)

    def refuse_data(self) -> None:
        """Raise KcacheError if any of the files holds a program's arrays."""
        program_data.refuse(head for store in self._stores for head in store.heads(self._files))

    def read(self, address: Address) -> Entry:
        """Return a file from the first store that has a good copy, or raise KcacheError.

        A layer's untrusted file is refused, or signing would make it trusted.
        """
        problem = "is damaged, changed or gone; run `kcache verify --repair`"
        for store in self._stores:
            for build in store.builds(address):
                try:
                    entry = self._stores.read(store, build, is_streamed=True)
                except DamagedError:
                    continue
                except (UntrustedError, OSError) as error:
                    problem = f"of {store.root} can't be used: {error}"
                    continue
                if entry and (not self._release or self._release.lists(entry)):
                    return entry
        raise KcacheError(f"entry {address.key[:12]} {problem}")

    def release(self, name: str, key_file: str | None) -> Release:
        """Return the files as a release, signed with the private key in `key_file` if given.

        A pin that came as a release is passed on with that release's builds, and with no key also
        with its signature. A newly signed document is kept in the store.
        """
        keys = frozenset(address.key for address in self._files)
        kept = [each for store in self._stores for each in releases.kept_in(store)]
        self._release = origin = releases.of_pin(kept, name, pins.Pin(keys, intact=True))
        try:
            release = self._as_release(name)
        except KcacheError:
            self._release = None
            release = self._as_release(name)
        if key_file is not None:
            release = signing.signed(release, key_file)
            try:
                releases.keep(self._stores.own, release)
            except OSError as error:
                log.warning("the signed document is not kept in the store: %s", error.strerror)
        elif origin and origin.document == release.document:
            release = origin
        elif origin and origin.signature and origin.name == name:
            problem = "loses its signature, since the store lacks some of its builds"
            log.warning("%r %s; pull or import it again first", name, problem)
        if not self._is_whole_pin:
            log.warning("this release is named %r, but may hold only a part of that pin", name)
        if len(release.encode()) > releases.MAX_BYTES:
            raise KcacheError(f"{len(self):,} entries are too many for one release")
        self._release = release
        return release

    def _as_release(self, name: str) -> Release:
        return Release.of(name, {releases.path(entry): checksum(entry) for entry in self})


def connect(settings: Settings, may_create: bool = False) -> Transfer:
    """Return a transfer for the remote. With `may_create`, make a file:// remote's folder."""
    if not settings.remote:
        raise UsageError(f"no remote is set; set KCACHE_REMOTE to {REMOTES}")
    if not settings.has_a_registry:
        return ObjectTransfer(settings.remote, settings.remote_timeout, may_create)
    try:
        from kcache.store.oci.transfer import ImageTransfer
    except ImportError:
        raise storage.needs_the_extra(settings.remote) from None
    return ImageTransfer(settings.remote, settings.remote_timeout)


def check_flags(pin: str | None, key_file: str | None) -> None:
    if pin is not None:
        pins.check_name(pin)
    elif key_file is not None:
        raise UsageError("--sign signs a release, so it needs --pin NAME")


def add(
    settings: Settings, stores: Stores, incoming: Bundle, pin: str | None, started: float
) -> staging.Added:
    """Add a bundle's or a remote's files to the store, if they are all intact and trusted.

    Raise DamagedError or UntrustedError if not. `auto_prune` spares them, and whatever was
    used since `started`.
    """
    stores.trust.check(incoming.release)
    added = staging.add_all(stores.own, incoming.files, incoming.release, pin)
    if settings.auto_prune:
        with suppress(KcacheError, OSError):
            eviction.keep_size(stores.own, settings.max_size, started, added.keys)
    return added


class Signer(NamedTuple):
    """Who has signed a release. The names appear in JSON."""

    signer: str | None  # the fingerprint of the key that the document names; None if unsigned
    trusted: bool | None  # None if there are no trusted keys, so that nothing was checked

    @classmethod
    def of(cls, release: Release | None, trust: signing.Trust) -> "Signer":
        claimed = signing.fingerprint(release.signer) if release and release.signature else None
        return cls(claimed, trust.accepts(release) if trust else None)


class Contents(NamedTuple):
    """What a release or a bundle holds: how many files it has of each kind."""

    targets: Counter[str]
    compilers: Counter[str]
    clients: Counter[str]

    @classmethod
    def of(cls, files: Iterable[Entry]) -> "Contents":
        found = cls(Counter(), Counter(), Counter())
        for file in files:
            found.targets[file.arch] += 1
            found.compilers[file.compiler] += 1
            found.clients[file.built.context.client] += 1
        return found


def describe_pin(stores: Stores, name: str) -> tuple[Contents, Signer, int]:
    """Return what a pin holds, who has signed it, and how many of its entries are not usable."""
    pin, usable = stores.pin(name), set()

    def files() -> Iterator[Entry]:
        for row in queries.rows(stores, None, (), "name", pin=name):
            with suppress(KcacheError, OSError):
                if row.key not in usable and (
                    file := stores.read(stores.by_root[row.store], row.address, is_streamed=True)
                ):
                    usable.add(row.key)
                    yield file

    contents = Contents.of(files())
    kept = [x for store in stores for x in releases.kept_in(store) if x.keys == pin.keys]
    whole = [x for x in kept if x.signature and _has_all_builds(stores, x)]
    release = releases.of_pin(list(filter(stores.trust.accepts, whole)) or whole, name, pin)
    return contents, Signer.of(release, stores.trust), len(pin.keys - usable)


def _has_all_builds(stores: Stores, release: Release) -> bool:
    return all(
        any(store.checksum(build) == wanted for store in stores for build in store.builds(address))
        for address, wanted in release.checksums().items()
    )
