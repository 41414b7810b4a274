"""Which entries `prune` removes, and in which order. `store/eviction.py` does the removing."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from kcache.admin.inspection import Inspector
from kcache.folders import places
from kcache.inputs.recording.journal import Journal
from kcache.model.reasons import State
from kcache.settings import Settings
from kcache.store.eviction import Pruned, Pruner
from kcache.store.files import Store
from kcache.store.index import Filter, Index, Row, matching
from kcache.tools.pch_folder import PchFolder
from kcache.util import units
from kcache.util.errors import UsageError
from kcache.util.logs import log

_STAT_CACHE_SECONDS = 7 * 86400


class PruneOptions(NamedTuple):
    """The options of `prune`. An entry goes if any one criterion selects it and no pin holds it.

    `max_size` is in bytes, and `older_than` in seconds. `everything` also releases every pin.
    `name` and `client` narrow the criteria to their entries, or with no criterion select those.
    """

    max_size: int | None = None
    older_than: float | None = None
    stale: bool = False
    everything: bool = False
    unpin: Iterable[str] = ()
    dry_run: bool = False
    name: str | None = None
    client: str | None = None
    keep_pins: int | None = None

    @property
    def is_narrowed(self) -> bool:
        return (self.name, self.client) != (None, None)

    @property
    def is_plain(self) -> bool:
        return self.max_size is None and self.older_than is None and not self.stale

    def size_limit(self, configured: int) -> int | None:
        """Return the size to prune down to, or None for no limit.

        That is `max_size` if it is given, None if only other criteria are, and otherwise
        `configured`, the size from the settings.
        """
        return configured if self.is_plain and not self.is_narrowed else self.max_size


def prune(
    store: Store,
    inspector: Inspector,
    options: PruneOptions,
    settings: Settings,
    report: Callable[[Row], None],
) -> Pruned:
    """Prune the store's entries and journal, and the user's precompiled headers and folders.

    `report` is called for each entry that is removed, or that a dry run would remove.
    """
    max_size, age, stale, everything, unpin, dry_run, name, client, keep_pins = options
    if "" in (name, client):
        raise UsageError("an empty --name or --client would select every entry")
    if everything and options.is_narrowed:
        raise UsageError("--all removes every entry and pin, so it takes no --name or --client")
    if everything and keep_pins:
        raise UsageError("--all removes every entry and pin, so it takes no --keep-pins")
    size = options.size_limit(settings.max_size)
    if settings.origins["dir"] != "default" and not os.path.isdir(store.root):
        log.warning("there is no folder %s, so no store was pruned", store.root)

    def is_chosen(row: Row) -> bool:
        return client is None or row.client.lower() == client.lower()

    def cannot_hit(row: Row) -> bool:
        """Return whether an entry is stale and can no longer hit.

        An entry that is stale only because its package was upgraded still hits, and the new
        version may well ask for most of the same kernels.
        """
        inspection = inspector.judge(row)
        return inspection.state is State.STALE and not inspection.would_hit

    with Index(store) as index:
        pruner = Pruner(index, dry_run, report)
        pruner.begin(unpin, 0 if everything else keep_pins)
        pruner.drop_stat_cache(0 if everything else _STAT_CACHE_SECONDS)
        named, others_age = matching(name), None if options.is_narrowed else age
        old_misses = Journal(store).prune(0 if everything else others_age, dry_run)
        if everything or (options.is_narrowed and options.is_plain):
            pruner.remove(named, is_chosen)
        if age is not None:
            pruner.remove(named & Filter("last_used < ?", (time.time() - age,)), is_chosen)
        if stale:
            pruner.remove(named, lambda row: is_chosen(row) and cannot_hit(row))
        if size is not None:  # last, since the other criteria may have freed enough
            pruner.remove(named, is_chosen, down_to=size)
        pruned = replace(pruner.finish(), misses=old_misses)
    if options.is_narrowed:
        return pruned
    pruned.debris += places.trim(dry_run)
    if size is not None and pruned.pinned and pruned.remaining_bytes > size:
        log.warning(
            "pins keep %s at %s, over its limit of %s; `kcache prune --unpin NAME` releases one",
            *(store.root, units.format_size(pruned.remaining_bytes), units.format_size(size)),
        )
    limits = [settings.header_cache_size, 0 if everything else max_size]
    pch_limit = min(limit for limit in limits if limit is not None)
    headers, header_bytes = PchFolder.of_user(pch_limit).trim(age, dry_run)
    return replace(pruned, headers=headers, header_bytes=header_bytes)
