"""Add the files of an import or a pull to a store: all of them, or none."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import cache, partial
from itertools import count
from typing import NamedTuple

from kcache.model.entry import Entry
from kcache.model.entryfile import BODY, checksum, checksum_in
from kcache.store import builds, pins, releases
from kcache.store.files import Address, Store, withheld
from kcache.store.folder import retried
from kcache.store.releases import Release
from kcache.store.usage import UsageLog
from kcache.util import text
from kcache.util.errors import KcacheError


class Added(NamedTuple):
    """The numbers of files that were written to the store and that it already had, and all keys."""

    written: int
    present: int
    keys: frozenset[str]


class _Staged(NamedTuple):
    """One file of an import or a pull."""

    address: Address  # with its bucket
    checksum: str
    is_host_code: bool
    path: str = ""  # where it waits in `tmp/`; "" if it is present, and could not be linked there
    present: Address | None = None  # the store's own build, if that will do

    def is_at(self, path: str) -> bool:
        """Return whether `path` still names this build, with an owner that this user trusts."""
        with suppress(OSError):
            start, status = text.read_regular(path, BODY, start_only=True)
            is_trusted = not self.is_host_code or status.st_uid in (0, os.geteuid())
            return is_trusted and checksum_in(start) == self.checksum
        return False


def add_all(
    store: Store, files: Iterable[Entry], release: Release | None, pin: str | None
) -> Added:
    """Store `files`. Then keep `release`, and pin.

    Nothing is stored until `files` has ended, so an error from it changes nothing. If a write
    fails, the earlier ones are undone. A kill may leave some of the files, but never the pin.
    """
    try:
        with ExitStack() as at_end:
            stage = partial(_stage, store, _temporary_paths(store, at_end), release is not None)
            staged = list(map(stage, files))
            at_end.callback((log := UsageLog(store)).flush)
            with pins.lock(store):
                _publish(store, staged, release, pin)
                with suppress(OSError):
                    builds.drop_unneeded(store)
            for file in (file for file in staged if not file.present):
                log.published(file.address.entry)
    except OSError as error:
        raise KcacheError(f"can't write to the store {store.root}: {error.strerror}") from None
    present = sum(bool(file.present) for file in staged)
    return Added(len(staged) - present, present, frozenset(file.address.key for file in staged))


def _temporary_paths(store: Store, at_end: ExitStack) -> Callable[[], str]:
    """Return a function that gives new paths in `tmp/`, which prune leaves until `at_end`."""
    locked, numbers = cache(lambda: at_end.enter_context(store.temporary([]))), count()

    def new_path() -> str:
        at_end.callback(_quietly, os.unlink, path := f"{locked()}.{next(numbers)}")
        return path

    return new_path


def _stage(store: Store, new_path: Callable[[], str], must_be_exact: bool, entry: Entry) -> _Staged:
    """Write a file to `tmp/`. If the store has it, make a link instead, in case of a prune."""
    address = Address(entry.request_digest, entry.key, entry.bucket)
    staged = _Staged(address, checksum(entry), entry.is_host_code)
    for build in store.builds(address):
        with suppress(KcacheError, OSError):
            here = store.read(build, is_streamed=True)
            if here and (checksum(here) == staged.checksum or not must_be_exact):
                kept = staged._replace(checksum=checksum(here), present=build)
                with suppress(OSError):
                    os.link(store.path(build), link := new_path())
                    kept = kept._replace(path=link)
                if kept.is_at(kept.path or store.path(build)):
                    return kept
    with open(store.create(path := new_path(), withheld=withheld(entry)), "wb") as new:
        new.writelines(entry.file.chunks())
    return staged._replace(path=path)


def _publish(store: Store, staged: list[_Staged], release: Release | None, pin: str | None) -> None:
    """Move the files into place and pin them, under the lock. On a failure, take them back."""
    with ExitStack() as undo:
        # The document goes first, so that no file of a signed layer is ever an unlisted one.
        if release and (document := releases.keep(store, release)):
            undo.callback(_quietly, os.unlink, document)
        for file in staged:
            address, its_checksum, _, path, present = file
            if present and file.is_at(store.path(present)):
                if len(store.builds(address)) > 1:  # so that lookups prefer it, after a rollback
                    _quietly(os.utime, store.path(present))
                continue
            if not path:
                raise KcacheError(f"a prune has just removed the entry {address.key[:12]}; retry")
            before = store.candidates(address.request)
            if (build := retried(partial(store.place, path, address, its_checksum))) not in before:
                undo.callback(_quietly, store.remove, build)
        if pin is not None:
            pins.write(store, pin, (file.address.key for file in staged))
        undo.pop_all()


def _quietly(action: Callable[..., object], *arguments: object) -> None:
    with suppress(OSError):
        action(*arguments)
