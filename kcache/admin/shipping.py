"""Choose the files to export or push, make a release of them, and add one to the store."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from kcache.admin import program_data, queries
from kcache.cache.lookup import Stores
from kcache.model.stored import Stored, checksum
from kcache.settings import Settings
from kcache.store import eviction, pins, releases, signing, staging
from kcache.store.bundle import Bundle
from kcache.store.files import Address, Artifacts
from kcache.store.releases import Release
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
        self._files = sorted({(row.bucket, row.address) for row in rows}, key=lambda x: x[1].key)
        if pin is not None and not pattern and not arch:
            pinned = queries.pin_named(stores, pin)
            if not pinned.intact:
                raise KcacheError(f"the pin {pin!r} is damaged; make it again with `warm --pin`")
            if lost := len(pinned.keys - {address.key for _, address in self._files}):
                lacking = units.count(lost, "entry")
                raise KcacheError(f"the store lacks {lacking} of the pin; warm it again")
        if not self._files:
            raise KcacheError(f"no entry matches, so nothing was written; {queries.LIST_HINT}")
        self._is_whole_pin = not pattern and not arch
        self._release: Release | None = None

    def __len__(self) -> int:
        return len(self._files)

    def __iter__(self) -> Iterator[tuple[str, Stored]]:
        return ((bucket, self.read(bucket, address)) for bucket, address in self._files)

    def refuse_data(self) -> None:
        """Raise KcacheError if any of the files holds a program's arrays."""
        addresses = [address for bucket, address in self._files if bucket == Artifacts.name]
        program_data.refuse((store.artifacts, at) for at in addresses for store in self._stores)

    def read(self, bucket: str, address: Address) -> Stored:
        """Return a file from the first store that has a good copy, or raise KcacheError.

        A layer's untrusted file is refused, or signing would make it trusted.
        """
        problem = "is damaged, changed or gone; run `kcache verify --repair`"
        for store in self._stores:
            try:
                stored: Stored | None = self._stores.read(store.buckets[bucket], address)
            except DamagedError:
                continue
            except (UntrustedError, OSError) as error:
                problem = f"of {store.root} can't be used: {error}"
                continue
            if stored and (not self._release or self._release.lists(bucket, stored)):
                return stored
        raise KcacheError(f"entry {address.key[:12]} {problem}")

    def release(self, name: str, key_file: str | None) -> Release:
        """Return the files as a release, signed with the private key in `key_file` if given.

        A signed document is also kept in the store. With no key, a kept one that has the same name
        and files is returned, so that a release can be passed on with its signature.
        """
        files = {releases.path(bucket, Address.of(file)): checksum(file) for bucket, file in self}
        release = Release.of(name, files)
        if key_file is None:
            kept = (each for store in self._stores for each in releases.kept_in(store))
            signed = [x for x in kept if x.signature and (x.name, x.keys) == (name, release.keys)]
            release = next((x for x in signed if x.document == release.document), release)
            if signed and not release.signature:
                log.warning(
                    "%r loses its signature, since some of its entries were replaced by other"
                    " builds; pull or import it again first",
                    name,
                )
        else:
            release = signing.signed(release, key_file)
            try:
                releases.keep(self._stores.own, release)
            except OSError as error:
                log.warning("the signed document is not kept in the store: %s", error.strerror)
        if not self._is_whole_pin:
            log.warning("this release is named %r, but may hold only a part of that pin", name)
        if len(release.encode()) > releases.MAX_BYTES:
            raise KcacheError(f"{len(self):,} entries are too many for one release")
        self._release = release
        return release


def check_flags(pin: str | None, key_file: str | None) -> None:
    if pin is not None:
        pins.check_name(pin)
    elif key_file is not None:
        raise UsageError("--sign signs a release, so it needs --pin NAME")


def add(
    settings: Settings, stores: Stores, incoming: Bundle, pin: str | None, started: float
) -> staging.Added:
    """Add a bundle's or a remote's files to the store, if they are all intact and trusted.

    Raise DamagedError or UntrustedError if not. `auto_prune` spares what was added since `started`.
    """
    stores.trust.check(incoming.release)
    added = staging.add_all(stores.own, incoming.files, incoming.release, pin)
    if settings.auto_prune:
        with suppress(KcacheError, OSError):
            eviction.keep_size(stores.own, settings.max_size, started)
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
    def of(cls, files: Iterable[Stored]) -> "Contents":
        found = cls(Counter(), Counter(), Counter())
        for file in files:
            found.targets[file.arch] += 1
            found.compilers[file.compiler] += 1
            found.clients[file.built.context.client] += 1
        return found


def describe_pin(stores: Stores, name: str) -> tuple[Contents, Signer, int]:
    """Return what a pin holds, who has signed it, and how many of its entries are not usable."""
    keys = queries.pin_named(stores, name).keys
    checksums: dict[str, str] = {}

    def files() -> Iterator[Stored]:
        for row in queries.rows(stores, None, (), "name", pin=name):
            bucket = stores.bucket_of(row.store, row.bucket)
            with suppress(KcacheError, OSError):
                path = releases.path(row.bucket, row.address)
                if path not in checksums and (file := stores.read(bucket, row.address)):
                    checksums[path] = checksum(file)
                    yield file

    contents = Contents.of(files())
    kept = [x for store in stores for x in releases.kept_in(store) if x.signature]
    kept = list(filter(stores.trust.accepts, kept)) or kept
    # A file may have been replaced by another signed release's build of the same key.
    is_listed = all(any(x.files.get(k) == v for x in kept) for k, v in checksums.items())
    signers = [Signer.of(each, stores.trust) for each in kept if is_listed and each.keys == keys]
    signer = max(signers, key=lambda x: (bool(x.trusted), bool(x.signer)), default=None)
    return contents, signer or Signer.of(None, stores.trust), len(keys) - len(checksums)
