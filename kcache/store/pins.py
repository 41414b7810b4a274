"""Pins: named sets of keys that `prune` spares. A pin file has a key per line, then a checksum."""

import fnmatch
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple
from urllib.parse import quote, unquote

from kcache.store.files import Store
from kcache.store.folder import SHARED
from kcache.util import text
from kcache.util.errors import KcacheError, UsageError, suggestion

LOCK_SECONDS = 60

_MAX_BYTES = 256 << 20  # four million keys; a longer file is damaged
_FILE = re.compile(r"[\w.~%-]+\.pin", re.ASCII)
_GLOB = re.compile(r"[*?[]")


class Pin(NamedTuple):
    """A pin as it was read from its file."""

    keys: frozenset[str]  # for a damaged pin, the keys that are still readable
    intact: bool


@contextmanager
def lock(store: Store, timeout: float = LOCK_SECONDS) -> Iterator[None]:
    """Hold the lock for writing a pin or removing an entry. Raise KcacheError if that fails."""
    path = f"{store.shared}/locks/pins"
    with ExitStack() as stack:
        try:
            stack.enter_context(store.exclusive(path, timeout))
        except OSError as error:
            raise KcacheError(f"can't lock the pins of {store.root}: {error.strerror}") from None
        try:
            yield
        finally:
            with suppress(OSError):
                os.unlink(path)


def is_valid_name(name: str) -> bool:
    with suppress(UnicodeError):
        return 0 < len(quoted(name)) <= 200
    return False


def check_name(name: str) -> None:
    if not is_valid_name(name):
        raise UsageError("a pin's name must be 1 to 200 characters long")


def quoted(name: str) -> str:
    """Return a pin's name as a file name."""
    return quote(name, safe="", errors="surrogateescape")


def unquoted(file_name: str) -> str:
    return unquote(file_name, errors="surrogateescape")


def read_all(store: Store) -> dict[str, Pin]:
    pins = {}
    for file in sorted(store.children(f"{SHARED}/pins", _FILE), key=lambda file: file.name):
        try:
            data = text.read_regular(file.path, _MAX_BYTES, start_only=True)[0]
        except FileNotFoundError:
            continue
        except OSError as error:  # which must stop a prune, since the pin's entries are unknown
            raise OSError(error.errno, error.strerror, file.path) from None
        keys = frozenset(key.decode() for key in re.findall(rb"(?<!:)[0-9a-f]{64}", data))
        pins[unquoted(file.name.removesuffix(".pin"))] = Pin(keys, data == encoded(keys))
    return pins


def read(stores: Iterable[Store], name: str) -> tuple[Store, Pin]:
    """Return the first store that has a pin of that name, and the pin, or raise UsageError."""
    known: set[str] = set()
    for store in stores:
        if name in (pins := read_all(store)):
            return store, pins[name]
        known.update(pins)
    hint = f"; {suggestion(name, known)}" if known else ""
    raise UsageError(f"there is no pin {name!r}, which `pull` or `warm --pin` would make{hint}")


def to_release(store: Store, patterns: Iterable[str], keep: int | None) -> tuple[str, ...]:
    """Return the pins that `patterns` select, and of the rest all but the `keep` last written.

    A pattern is a pin's name, or else a glob. Raise UsageError for a plain name that no pin has.
    """
    names, chosen = read_all(store).keys(), set()
    for pattern in patterns:
        if pattern in names or not _GLOB.search(pattern):
            read([store], pattern)
            chosen.add(pattern)
        else:
            chosen.update(fnmatch.filter(names, pattern))
    if keep is not None:
        written = {name: os.stat(path_in(store, name)).st_mtime_ns for name in names - chosen}
        chosen.update(sorted(written, key=lambda name: (written[name], name), reverse=True)[keep:])
    return tuple(sorted(chosen))


def write(store: Store, name: str, keys: Iterable[str]) -> None:
    """Write a pin, under the lock. One that stays the same takes no space, and gets a new time."""
    path, data = path_in(store, name), encoded(frozenset(keys))
    with suppress(OSError):
        if text.read_regular(path, _MAX_BYTES)[0] == data:
            return os.utime(path)
    return store.write(path, data, durable=True)


def remove(store: Store, name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path_in(store, name))


def path_in(store: Store, name: str) -> str:
    return f"{store.shared}/pins/{quoted(name)}.pin"


def encoded(keys: frozenset[str]) -> bytes:
    lines = "".join(f"{key}\n" for key in sorted(keys)).encode()
    return lines + f"sha256:{hashlib.sha256(lines).hexdigest()}\n".encode()
