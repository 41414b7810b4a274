"""Sign releases, and decide which files from outside the store may be used.

The `cryptography` package does the Ed25519. It is imported only when there is a signature to make
or to check.
"""

import binascii
import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache

from kcache.model.entry import Entry
from kcache.store import releases
from kcache.store.files import Store
from kcache.store.releases import Release
from kcache.util import text
from kcache.util.cached import cached
from kcache.util.errors import DamagedError, KcacheError, UntrustedError, UsageError

_PUBLIC_KEY = re.compile(r"-----BEGIN PUBLIC KEY-----([^-]*)-----END PUBLIC KEY-----")
_DER_START = bytes.fromhex("302a300506032b6570032100")  # of every Ed25519 public key: RFC 8410


def signed(release: Release, key_file: str) -> Release:
    """Return the release with a signature by the private key in the PEM file `key_file`."""
    with _needing_the_extra("--sign"):
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

    try:
        with open(key_file, "rb") as file:  # which may be a pipe from a secret manager
            key = load_pem_private_key(text.canonical(file.read(1 << 20), key_file), None)
    except OSError as error:
        raise UsageError(f"can't read {key_file}: {error.strerror}") from None
    except TypeError:
        raise UsageError(f"{key_file} has a password; pipe it through `openssl pkey`") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        remedy = "`openssl genpkey -algorithm ed25519` makes one"
        raise UsageError(f"{key_file} is not an Ed25519 private key in PEM; {remedy}")
    signer = key.public_key().public_bytes_raw()
    return release._replace(signer=signer, signature=key.sign(release.document))


def fingerprint(public_key: bytes) -> str:
    """Return the SHA-256 of a public key's DER form, as `openssl` and `sha256sum` would give it."""
    return hashlib.sha256(_DER_START + public_key).hexdigest()


class Trust:
    """The `trusted_keys` setting. With no key file it is false, and it then accepts everything.

    If a key file is bad, or `cryptography` is missing, it accepts nothing.
    """

    def __init__(self, key_files: Sequence[str] = ()) -> None:
        self._key_files = key_files
        self._releases: dict[str, Release | str] = {}  # by path; a string says why it is refused

    def __bool__(self) -> bool:
        return bool(self._key_files)

    @cached
    def keys(self) -> frozenset[bytes]:
        """The trusted public keys. Raises KcacheError if they can't be read, or can't be used."""
        with _needing_the_extra("trusted_keys"):
            import cryptography.hazmat.primitives.asymmetric.ed25519  # noqa: F401
        return frozenset(key for file in self._key_files for key in _public_keys(file))

    def check(self, release: Release | None) -> None:
        """Raise UntrustedError if there are trusted keys, and none has signed the release."""
        if not self:
            return
        keys = self.keys
        if not (release and release.signature):
            raise UntrustedError("it is not signed, and trusted_keys is set")
        if release.signer not in keys:
            signer = fingerprint(release.signer)[:16]
            raise UntrustedError(f"its signer, {signer}, is not among the trusted keys")
        if not _verifies(release.signer, release.signature, release.document):
            raise UntrustedError("its signature does not match its document")

    def accepts(self, release: Release | None) -> bool:
        """Return whether `check` passes. A bad key file or a missing extra gives False."""
        with suppress(KcacheError):
            self.check(release)
            return True
        return False

    def check_file(self, store: Store, entry: Entry) -> None:
        """Raise UntrustedError unless a trusted release that is kept in `store` lists the file."""
        known = list(self._releases.values())
        if any(isinstance(each, Release) and each.lists(entry) for each in known):
            return
        # Documents are read one at a time, since the newest usually lists all that is needed.
        found = []
        for file in releases.paths_in(store):
            if file not in self._releases:
                self._releases[file] = self._checked(file)
            found.append(release := self._releases[file])
            if isinstance(release, Release) and release.lists(entry):
                return
        refusals = [each for each in found if isinstance(each, str)]
        raise UntrustedError("; ".join(["no trusted release lists it", *refusals[:1]]))

    def _checked(self, file: str) -> Release | str:
        """Return the release in `file` if it is trusted, and otherwise why it is not."""
        try:
            self.check(release := releases.read(file))
        except (DamagedError, UntrustedError) as error:
            return f"{file} is refused, since {error}"
        except KcacheError as error:
            return str(error)
        return release


@lru_cache(16)  # the proxy has a `Trust` for each calling process
def _verifies(signer: bytes, signature: bytes, document: bytes) -> bool:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    with suppress(InvalidSignature):
        Ed25519PublicKey.from_public_bytes(signer).verify(signature, document)
        return True
    return False


def _public_keys(file: str) -> list[bytes]:
    """Return the Ed25519 public keys in a PEM file, or raise UsageError.

    The PEM reader of `cryptography` takes longer to import than a thousand hits take to check.
    """
    try:
        content = text.read(file)
    except UsageError as error:
        raise UsageError(f"trusted_keys: {error}") from None
    with suppress(ValueError):
        found = [binascii.a2b_base64(block) for block in _PUBLIC_KEY.findall(content)]
        if found and all(len(der) == 44 and der.startswith(_DER_START) for der in found):
            return [der.removeprefix(_DER_START) for der in found]
    remedy = "`openssl pkey -pubout` makes one from a private key"
    raise UsageError(f"trusted_keys: {file} is not an Ed25519 public key in PEM; {remedy}")


@contextmanager
def _needing_the_extra(subject: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise KcacheError(f"{subject} needs the sign extra, as in: pip install '.[sign]'") from None
