"""Explain the misses that are due to a file or a folder that can't be used."""

import os
from collections.abc import Callable

from kcache.cache.lookup import Stores
from kcache.model.reasons import Miss, Reason
from kcache.store.files import Address, Bucket, S
from kcache.util.errors import UntrustedError


def examine(
    stores: Stores, bucket: Bucket[S], request: str, is_wanted: Callable[[str], bool] = bool
) -> tuple[list[S], Miss | None]:
    """Return a request's usable files in a bucket, and the miss that the others explain, if any.

    Only the files whose keys `is_wanted` accepts are read.
    """
    rejected: dict[Address, Exception] = {}
    wanted = (address for address in bucket.candidates(request) if is_wanted(address.key))
    usable = list(stores.usable(bucket, wanted, rejected))
    for address, error in rejected.items():
        if isinstance(error, UntrustedError):
            miss = Miss(Reason.UNTRUSTED, f"no trusted release lists the entry {address.key[:12]}")
        elif isinstance(error, PermissionError):
            miss = Miss(Reason.DAMAGED, f"this user may not read the entry {address.key[:12]}")
        else:
            miss = Miss(Reason.DAMAGED, f"entry {address.key[:12]} was damaged")
        layer = f"in the layer {bucket.root}, {miss.explanation}" if bucket.is_layer else ""
        return usable, miss._replace(layer=layer)
    if bucket.is_layer and os.access(bucket.base, os.R_OK):  # `kcache run` reports a whole layer
        try:
            os.listdir(bucket.folder(request))
        except FileNotFoundError:
            pass
        except OSError as error:
            problem = f"a part of the layer {bucket.root} can't be read: {error.strerror}"
            return usable, Miss(Reason.NEW, problem, layer=problem)
    return usable, None
