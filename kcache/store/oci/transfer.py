"""`push` and `pull` for a registry. A release's name is its image's tag."""

import re
from collections.abc import Callable, Iterator

from kcache.model.entry import Entry
from kcache.store.files import Address, Store
from kcache.store.oci import image
from kcache.store.oci.repository import Repository, digest_of
from kcache.store.releases import Release
from kcache.store.transfer import (
    Pushed,
    Transfer,
    first_listed,
    scratch_folder,
    stored_builds,
    unusable,
)
from kcache.util import blobs
from kcache.util.errors import UsageError

_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)


class ImageTransfer(Transfer):
    """A transfer to or from oci://HOST/REPOSITORY."""

    def __init__(self, url: str, timeout: float) -> None:
        super().__init__(url)
        self._repository = Repository(url, timeout)
        # Kept by name, so that a tag that moves meanwhile can't mix two images.
        self._manifests: dict[str, image.Manifest] = {}

    def names(self) -> list[str]:
        return sorted(filter(_TAG.fullmatch, self._repository.tags()))

    def _document(self, name: str) -> bytes | None:
        if (data := self._repository.manifest(_as_tag(name))) is None:
            return None
        manifest = self._manifests[name] = image.parse(data)
        return image.document_in(self._repository.blob(*manifest.document))

    def size(self, release: Release) -> int:
        return self._manifests[release.name].entry_bytes

    def files(self, release: Release, store: Store) -> Iterator[Entry]:
        lacking = {}
        for address, checksum in release.checksums().items():
            if entry := first_listed(release, address, stored_builds(store, address, checksum)):
                yield entry
            else:
                lacking[image.path_of(address)] = address
        if not lacking:
            return
        layer = self._repository.blob(*self._manifests[release.name].entries)
        for path, file in image.files_in(layer, scratch_folder(store)):
            if wanted := lacking.pop(path, None):
                if not (entry := first_listed(release, wanted, [file])):
                    raise unusable(wanted, "damaged or altered")
                yield entry
        if lacking:
            raise unusable(min(lacking.values()), "missing")

    def push(self, release: Release, read: Callable[[Address], Entry], force: bool) -> Pushed:
        tag = _as_tag(release.name)
        self._check_name_is_free(release, force)
        built = image.build(release, map(read, release.checksums()))
        has_sent_entries, *_ = [self._repository.upload(x, name) for name, x in built.blobs.items()]
        self._check_name_is_free(release, force)  # again, since another push may have ended
        self._repository.put_manifest(tag, built.manifest)
        sent = len(release.files) if has_sent_entries else 0
        size = image.parse(built.manifest).entry_bytes if sent else 0
        return Pushed(sent, len(release.files) - sent, size, 0, digest_of(blobs.of(built.manifest)))


def _as_tag(name: str) -> str:
    if not _TAG.fullmatch(name):
        rule = "up to 128 letters, digits, _, . and -, with no . or - first"
        raise UsageError(f"{name!r} can't be a tag in a registry, which takes {rule}")
    return name
