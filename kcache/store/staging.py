"""Add the files of an import or a pull to a store: all of them, or none."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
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
    """Where one file lies in the staging file, and where it is to go."""

    bucket: AnyBucket
    address: Address
    offset: int
    size: int
    is_present: bool


def add_all(
    store: Store, files: Iterable[tuple[str, Stored]], release: Release | None, pin: str | None
) -> Added:
    """Store `files`, which are pairs of a bucket's name and a file. Then keep `release`, and pin.

    Nothing is stored until `files` has ended, so an error from it changes nothing. If a write
    fails, the new files are removed again. A kill may leave some of them, but never the pin.
    """
    try:
        store.make_folder(f"{store.base}/tmp")
        with tempfile.TemporaryFile(dir=f"{store.base}/tmp") as spool:
            staged = list(_staged(store, files, spool, is_exact=release is not None))
            spool.flush()
            _publish(store, staged, spool.fileno(), release, pin)
    except OSError as error:
        raise KcacheError(f"can't write to the store {store.root}: {error.strerror}") from None
    present = sum(each.is_present for each in staged)
    return Added(len(staged) - present, present)


def _staged(
    store: Store, files: Iterable[tuple[str, Stored]], spool: IO[bytes], is_exact: bool
) -> Iterator[_Staged]:
    """Append each file to `spool`, and note whether the store has it.

    Two builds of one key differ in their time and host. A release lists one of them, so with
    `is_exact` the other does not count.
    """
    for name, stored in files:
        bucket, address, here = store.buckets[name], Address.of(stored), None
        with suppress(DamagedError, OSError):
            here = bucket.read(address)
        is_present = here is not None and (here.file == stored.file or not is_exact)
        yield _Staged(bucket, address, spool.tell(), spool.write(stored.file), is_present)


def _publish(
    store: Store, staged: list[_Staged], spool: int, release: Release | None, pin: str | None
) -> None:
    logs = {bucket: UsageLog(bucket) for bucket in store.buckets.values()}

    def write(file: _Staged) -> None:
        file.bucket.publish(file.address, os.pread(spool, file.size, file.offset))
        logs[file.bucket].published(file.address)

    new = [file for file in staged if file.bucket.size(file.address) is None]
    try:
        if release:  # first, so that no file of a signed layer is ever replaced by an unlisted one
            releases.keep(store, release)
        for file in staged:
            if not file.is_present:
                write(file)
        if pin is not None:
            with pins.lock(store):
                pins.write(store, pin, (file.address.key for file in staged))
    except OSError:
        for file in new:
            with suppress(OSError):
                file.bucket.remove(file.address)
        raise
    else:
        # Until the pin was written, a prune may have removed any of these.
        for file in staged if pin is not None else ():
            if file.bucket.size(file.address) is None:
                write(file)
        if release:
            releases.keep(store, release)
    finally:
        for log in logs.values():
            log.flush()
