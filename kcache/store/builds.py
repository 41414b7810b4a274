"""Remove the builds and release documents that nothing needs any longer.

Each pinned release keeps the very builds that it lists, so that it stays usable and can be passed
on with its signature. Of an entry's other builds, one stays for each signer and for each owner.
"""

import os
from collections.abc import Container, Mapping
from contextlib import suppress

from kcache.store import pins, releases
from kcache.store.files import Address, Store
from kcache.store.releases import Release
from kcache.util.errors import DamagedError, KcacheError


def drop_unneeded(store: Store) -> None:
    """Remove what unpinned releases have left behind. The caller must hold the pins' lock."""
    try:
        kept = {path: (each, each.checksums()) for path, each in _documents(store).items()}
    except DamagedError:
        return
    documents = [release for release, _ in kept.values()]
    pinned = [releases.of_pin(documents, *each) for each in pins.read_all(store).items()]
    entries = {file for _, files in kept.values() for file in files}
    present = {file: _checksums(store, file) for file in entries}
    needed: dict[Address, set[str]] = {file: set() for file in entries}
    signers: dict[Address, set[bytes]] = {file: set() for file in entries}

    def priority(path: str) -> tuple[bool, bool]:
        return kept[path][0] not in pinned, not kept[path][0].signature

    for path in sorted(kept, key=priority):
        release, files = kept[path]
        is_needed = is_pinned = release in pinned
        for file, checksum in files.items():
            is_covered = release.signer in signers[file] if release.signature else signers[file]
            if checksum in present[file].values() and (is_pinned or not is_covered):
                needed[file].add(checksum)
                signers[file].add(release.signer)
                is_needed = True
        if not is_needed:
            with suppress(OSError):
                os.unlink(path)
    for file, checksums in present.items():
        needed_first = sorted(checksums.items(), key=lambda each: each[1] not in needed[file])
        _drop_spare(store, dict(needed_first), needed[file])


def drop_replaced(store: Store, address: Address) -> None:
    """Remove the builds that a new one has replaced, unless the pins are locked just now."""
    with suppress(KcacheError, OSError), pins.lock(store, timeout=0):
        listed = {x.files.get(releases.path(address), "") for x in _documents(store).values()}
        _drop_spare(store, _checksums(store, address.entry), listed)


def _documents(store: Store) -> dict[str, Release]:
    """Read all release documents, newest first. Raise DamagedError if one's needs are unknown."""
    return {path: releases.read(path) for path in releases.paths_in(store)}


def _checksums(store: Store, address: Address) -> dict[Address, str]:
    """Return the checksum of each build of an entry, newest first.

    A file that this user may not read is left out, and so is never removed.
    """
    found = {build: store.checksum(build) for build in store.builds(address)}
    return {build: checksum for build, checksum in found.items() if checksum}


def _drop_spare(store: Store, builds: Mapping[Address, str], needed: Container[str]) -> None:
    """Of an entry's builds, keep each owner's first, and those with a `needed` checksum."""
    owners = set()
    for build, checksum in builds.items() if len(builds) > 1 else ():
        with suppress(OSError):
            owner = os.lstat(store.path(build)).st_uid
            if owner in owners and checksum not in needed:
                store.remove(build)
            elif not store.is_damaged(build):
                owners.add(owner)
