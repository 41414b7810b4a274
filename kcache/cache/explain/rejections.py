"""Explain the misses that are due to a file or a folder that can't be used."""

import os

from kcache.cache.lookup import Stores
from kcache.model.entry import key_ending
from kcache.model.reasons import Miss, Reason
from kcache.model.request import Job
from kcache.store.files import Address, Store
from kcache.store.folder import BUCKETS
from kcache.util.errors import UntrustedError


def examine(stores: Stores, store: Store, job: Job) -> Miss | None:
    """Return the miss that a job's unusable files in one store explain, if there are any."""
    rejected: dict[Address, Exception] = {}
    request = job.request.digest
    ending = key_ending(request, job.conditions) if job.conditions else ""
    for _ in stores.usable(store, request, ending, rejected):
        pass
    for address, error in rejected.items():
        if isinstance(error, UntrustedError):
            miss = Miss(Reason.UNTRUSTED, f"no trusted release lists the entry {address.key[:12]}")
        elif isinstance(error, PermissionError):
            miss = Miss(Reason.DAMAGED, f"this user may not read the entry {address.key[:12]}")
        else:
            miss = Miss(Reason.DAMAGED, f"entry {address.key[:12]} was damaged")
        layer = f"in the layer {store.root}, {miss.explanation}" if store.is_layer else ""
        return miss._replace(layer=layer)
    # `kcache run` reports a whole layer that can't be read.
    for bucket in (
        x for x in BUCKETS if store.is_layer and os.access(f"{store.root}/{x}", os.R_OK)
    ):
        try:
            os.listdir(store.folder(request, bucket))
        except FileNotFoundError:
            pass
        except OSError as error:
            problem = f"a part of the layer {store.root} can't be read: {error.strerror}"
            return Miss(Reason.NEW, problem, layer=problem)
    return None
