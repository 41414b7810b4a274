"""Why a job is in no store: how it differs from the nearest entry that is."""

from collections.abc import Iterator
from contextlib import suppress

from kcache.engine.comparison import changes, summary
from kcache.engine.stores import Stores
from kcache.model.entry import Entry
from kcache.model.reasons import Change, Miss, Reason
from kcache.model.request import Job
from kcache.store.files import Address
from kcache.support.errors import DamagedError
from kcache.tools.includes import Checker

_RELATIVES = 24  # how many earlier builds are compared


def miss(stores: Stores, job: Job) -> Miss:
    damaged: list[Address] = []
    own = [entry for store in stores for entry in stores.entries(store, job, damaged)]
    if damaged:
        return Miss(Reason.DAMAGED, f"entry {damaged[0].key[:12]} was damaged")
    entries, found = own[:_RELATIVES] or list(_relatives(stores, job)), []
    with suppress(DamagedError):
        found = _nearest(entries, job, stores.checker)
    source = job.request.source_digest
    seconds = next((e.built.seconds for e in entries if e.source_digest == source), 0)
    return Miss(found[0].kind if found else Reason.NEW, summary(found), seconds)


def _relatives(stores: Stores, job: Job) -> Iterator[Entry]:
    """Earlier builds of the same text or file, or of the same name if there is no file."""
    from kcache.store.index import Index, equal

    same_text = equal("source", job.request.source_digest)
    same_place = equal("file", job.site.file) if job.site.file else equal("name", job.name)
    same_target = equal("arch", job.request.arch)
    for store in stores:
        with Index(store, as_is=True) as index:
            rows = [*index.rows(same_text, "built", True, _RELATIVES)]
            rows += index.rows(same_place & same_target, "built", True, _RELATIVES)
            rows = rows or [*index.rows(same_place, "built", True, 1)]
        for address in dict.fromkeys(row.address for row in rows):
            with suppress(OSError, DamagedError):
                if entry := store.read(address):
                    yield entry


def _nearest(entries: list[Entry], job: Job, checker: Checker) -> list[Change]:
    """The changes since whichever of `entries` has the fewest. Earlier ones win a tie."""
    found = filter(None, (changes(entry, job, checker) for entry in entries))
    best: list[Change] = min(found, key=lambda c: (c[0].kind is Reason.TARGET, len(c)), default=[])
    if best and best[0].kind is Reason.TARGET:
        alike = {
            entry.arch for entry in entries if entry.source_digest == job.request.source_digest
        }
        if alike:
            best[0] = best[0]._replace(change=f"is not built, only {', '.join(sorted(alike))}")
    return best
