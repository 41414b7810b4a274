"""Notes on the entries that were compiled speculatively, and that no program has requested yet.

A note holds the reason why the request would have missed. The first process to request the entry
takes the note. A program counts it as its own miss if the entry was built during its run.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress

from kcache.model.reasons import Miss
from kcache.store.files import DIGEST, Store
from kcache.store.folder import SHARED
from kcache.util import text


def write_note(store: Store, request: str, miss: Miss) -> None:
    with suppress(OSError):
        store.write(_path(store, request), json.dumps(miss).encode())


def is_waiting(store: Store, request: str) -> bool:
    return os.access(_path(store, request), os.F_OK)


def take_note(store: Store, request: str) -> Miss | None:
    """Remove and return the note for a request's digest, or None if it is absent or unusable.

    Of concurrent callers, only one gets it.
    """
    with suppress(OSError, ValueError):
        note = text.read_regular(path := _path(store, request))[0]
        os.unlink(path)
        import msgspec  # which a hit needs only for such a note

        with suppress(msgspec.ValidationError):
            return msgspec.convert(json.loads(note), Miss)
    return None


def drop_removed(store: Store, requests: Iterable[str] | None = None) -> None:
    """Delete the notes of those `requests` that no longer have an entry; by default, of any."""
    if requests is None:
        requests = (note.name for note in store.children(f"{SHARED}/guessed", DIGEST))
    for request in requests:
        if is_waiting(store, request) and not store.candidates(request):
            with suppress(OSError):
                os.unlink(_path(store, request))


def _path(store: Store, request: str) -> str:
    return f"{store.shared}/guessed/{request}"
