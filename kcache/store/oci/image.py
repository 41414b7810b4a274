"""A release as an image: a store in two gzipped tar layers, with no times or owners.

    first layer    BUCKET/entries/ab/REQUEST/KEY, for each entry
    second layer   v1/releases-v1/FILE, the release's document, and then v1/pins/NAME.pin

The document has its own layer, so that it can be read without the entries.
"""

import hashlib
import io
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain
from typing import Any, NamedTuple

from kcache.model.entry import Entry
from kcache.store import archive, pins, releases
from kcache.store.files import Address, Store
from kcache.store.oci.repository import MANIFEST, digest_of
from kcache.store.releases import Release
from kcache.store.transfer import NoReleaseError
from kcache.util import blobs
from kcache.util.blobs import Blob
from kcache.util.errors import DamagedError

NO_RELEASE = "it is an image, but not one that `kcache push` has made"

_CONFIG = "application/vnd.oci.image.config.v1+json"
_LAYER = "application/vnd.oci.image.layer.v1.tar+gzip"
_BYTES = "kcache.bytes"  # the annotation for the size of the entries
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_ROOT = Store("")  # gives the paths inside an image


class Descriptor(NamedTuple):
    """How a manifest names a blob."""

    digest: str
    size: int


class Manifest(NamedTuple):
    """What kcache reads of a release's manifest."""

    entries: Descriptor
    document: Descriptor
    entry_bytes: int


class Image(NamedTuple):
    """An image to upload."""

    manifest: bytes
    blobs: dict[str, Blob]  # by digest; the entries' layer is first


def build(release: Release, entries: Iterable[Entry]) -> Image:
    """Return the image of a release. The same release always gives the same image."""
    sizes = []

    def entry_files() -> Iterator[tuple[str, Blob]]:
        for entry in entries:
            sizes.append(entry.file.size)
            yield path_of(Address(entry.request_digest, entry.key, entry.bucket)), entry.file

    named = [
        (releases.path_in(_ROOT, release), blobs.of(release.encode())),
        (pins.path_in(_ROOT, release.name), blobs.of(pins.encoded(release.keys))),
    ]
    layers = dict([_layer(entry_files()), _layer(named)])
    machine = os.uname().machine
    platform = {"architecture": _ARCHITECTURES.get(machine, machine), "os": "linux"}
    rootfs = {"type": "layers", "diff_ids": list(layers.values())}
    config = blobs.of(json.dumps(platform | {"config": {}, "rootfs": rootfs}).encode())
    by_digest = {digest_of(blob): blob for blob in (*layers, config)}
    *of_layers, of_config = (
        {"mediaType": kind, "digest": digest, "size": by_digest[digest].size}
        for kind, digest in zip((_LAYER, _LAYER, _CONFIG), by_digest, strict=True)
    )
    manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": of_config, "layers": of_layers}
    annotations = {"org.opencontainers.image.version": release.name, _BYTES: str(sum(sizes))}
    return Image(json.dumps(manifest | {"annotations": annotations}).encode(), by_digest)


def path_of(address: Address) -> str:
    return _ROOT.path(address._replace(build=address.key))


def _layer(files: Iterable[tuple[str, Blob]]) -> tuple[Blob, str]:
    """Return a layer with these files and their folders, and the digest of its tar archive."""
    sha, folders = hashlib.sha256(), set()

    def members() -> Iterator[bytes]:
        for path, file in files:
            *parents, name = accumulate(path[1:].split("/"), lambda a, b: f"{a}/{b}")
            for folder in (each for each in parents if each not in folders):
                folders.add(folder)
                yield from archive.member(folder, None)
            yield from archive.member(name, file)

    with tempfile.TemporaryFile() as layer:
        with archive.zipping(layer) as put:
            for chunk in chain(members(), [archive.END]):
                sha.update(chunk)
                put(chunk)
        return blobs.of_temporary(layer), f"sha256:{sha.hexdigest()}"


def parse(data: bytes) -> Manifest:
    """Read a manifest, or raise NoReleaseError if it can't be a release's."""
    try:
        fields = json.loads(data)
        entries, document = (Descriptor(x["digest"], int(x["size"])) for x in fields["layers"])
        is_named = all(re.fullmatch("sha256:[0-9a-f]{64}", x.digest) for x in (entries, document))
        # A copy in Docker's own format has lost its annotations.
        size = int(fields.get("annotations", {}).get(_BYTES, entries.size))
        if is_named and document.size <= releases.MAX_BYTES:
            return Manifest(entries, document, size)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        pass
    raise NoReleaseError(NO_RELEASE)


def document_in(layer: Iterable[bytes]) -> bytes:
    """Return the release file in an image's second layer. Raise DamagedError if there is none."""
    data = b"".join(layer)  # first, so that damage on the way is not taken for another image
    try:
        path, file = next(files_in([data], None), ("", blobs.of(b"")))
    except DamagedError:
        raise NoReleaseError(NO_RELEASE) from None
    if os.path.dirname(path) != f"{_ROOT.shared}/{releases.FOLDER}":
        raise NoReleaseError(NO_RELEASE)
    return file.read()


def files_in(layer: Iterable[bytes], scratch: str | None) -> Iterator[tuple[str, Blob]]:
    """Yield the path and the content of each file in a layer. `scratch` is as for an archive."""
    found = archive.members(io.BufferedReader(_Stream(iter(layer))), scratch)
    return ((f"/{name}", file) for name, file in found if file)


class _Stream(io.RawIOBase):
    """Chunks of bytes, as a file to read."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size
