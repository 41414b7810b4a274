"""Add the files of an import or a pull to a store: all of them, or none."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import IO, NamedTuple

from kcache.model.stored import Stored
from kcache.store import pins, releases
from kcache.store.files import Address, AnyBucket, Store
from kcache.store.releases import Release
from kcache.store.usage import UsageLog
from kcache.util.errors import DamagedError, KcacheError


class Added(NamedTuple):
    """The numbers of files that were written to the store, and that it already had."""

    written: int
    present: int


class _Staged(NamedTuple):
    """Where one file is to go, and where it lies in the staging file: a size and an offset."""

    bucket: AnyBucket
    address: Address
    content: tuple[int, int]
    replaced: tuple[int, int] | None  # the intact file that it replaces, if any
    is_present: bool


def add_all(
    store: Store, files: Iterable[tuple[str, Stored]], release: Release | None, pin: str | None
) -> Added:
    """Store `files`, which are pairs of a bucket's name and a file. Then keep `release`, and pin.

    Nothing is stored until `files` has ended, so an error from it changes nothing. If a write
    fails, the earlier ones are undone. A kill may leave some of the files, but never the pin.
    """
    try:
        store.make_folder(f"{store.base}/tmp")
        with tempfile.TemporaryFile(dir=f"{store.base}/tmp") as spool:
            staged = list(_staged(store, files, spool, release))
            spool.flush()
            _publish(store, staged, spool.fileno(), release, pin)
    except OSError as error:
        raise KcacheError(f"can't write to the store {store.root}: {error.strerror}") from None
    present = sum(each.is_present for each in staged)
    return Added(len(staged) - present, present)


def _staged(
    store: Store, files: Iterable[tuple[str, Stored]], spool: IO[bytes], release: Release | None
) -> Iterator[_Staged]:
    """Append each file to `spool`, and decide whether the store's own copy will do.

    Two builds of one key differ in their time and host, and a release lists only one of them. So a
    release's file replaces the other build, unless only that one is signed.
    """
    signed = [each for each in releases.kept_in(store) if each.signature]

    def spooled(stored: Stored) -> tuple[int, int]:
        offset = spool.tell()
        return spool.write(stored.file), offset

    for name, stored in files:
        bucket, address, here = store.buckets[name], Address.of(stored), None
        with suppress(DamagedError, OSError):
            here = bucket.read(address)
        if here and here.is_host_code and not bucket.is_ours(address, here.file):
            here = None  # another user's, which would not be served
        is_present = here is not None and (
            here.file == stored.file
            or release is None
            or (not release.signature and any(each.lists(name, here) for each in signed))
        )
        replaced = spooled(here) if here and not is_present else None
        yield _Staged(bucket, address, spooled(stored), replaced, is_present)


def _publish(
    store: Store, staged: list[_Staged], spool: int, release: Release | None, pin: str | None
) -> None:
    logs = {bucket: UsageLog(bucket) for bucket in store.buckets.values()}

    def write(file: _Staged, content: tuple[int, int]) -> None:
        file.bucket.publish(file.address, os.pread(spool, *content))
        logs[file.bucket].published(file.address)

    def quietly(action: Callable[..., object], *arguments: object) -> None:
        with suppress(OSError):
            action(*arguments)

    with ExitStack() as at_end, ExitStack() as undo:
        for log in logs.values():
            at_end.callback(log.flush)
        # The document goes first, so that no file of a signed layer is ever an unlisted one.
        if release and (document := releases.keep(store, release)):
            undo.callback(quietly, os.unlink, document)
        for file in (file for file in staged if not file.is_present):
            write(file, file.content)
            if file.replaced:
                undo.callback(quietly, write, file, file.replaced)
            else:
                undo.callback(quietly, file.bucket.remove, file.address)
        if pin is not None:
            with pins.lock(store):
                pins.write(store, pin, (file.address.key for file in staged))
        undo.pop_all()
        # Until the pin was written, a prune may have removed any of these.
        for file in staged if pin is not None else ():
            if file.bucket.size(file.address) is None:
                write(file, file.content)
        if release:
            releases.keep(store, release)
