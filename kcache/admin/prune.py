"""Which entries `prune` removes, and in which order. `store/eviction.py` does the removing."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from kcache.admin.inspection import Inspector
from kcache.inputs.recording.journal import Journal
from kcache.model.reasons import State
from kcache.settings import Settings
from kcache.store import pins
from kcache.store.eviction import Pruned, Pruner
from kcache.store.files import Store
from kcache.store.index import Filter, Row, indexes
from kcache.tools.pch_folder import PchFolder
from kcache.util import units
from kcache.util.logs import log


class PruneOptions(NamedTuple):
    """The options of `prune`. An entry goes if any one criterion selects it and no pin holds it.

    `max_size` is in bytes, and `older_than` in seconds. `everything` also releases every pin.
    """

    max_size: int | None = None
    older_than: float | None = None
    stale: bool = False
    everything: bool = False
    unpin: Iterable[str] = ()
    dry_run: bool = False

    def size_limit(self, configured: int) -> int | None:
        """Return the size to prune down to, or None for no limit.

        That is `max_size` if it is given, None if only `older_than` or `stale` is, and otherwise
        `configured`, the size from the settings.
        """
        is_plain = self.max_size is None and self.older_than is None and not self.stale
        return configured if is_plain else self.max_size


def prune(
    store: Store,
    inspector: Inspector,
    options: PruneOptions,
    settings: Settings,
    report: Callable[[Row], None],
) -> Pruned:
    """Prune the store's entries and journal, and the user's precompiled headers. Return the counts.

    `report` is called for each entry that is removed, or that a dry run would remove.
    """
    max_size, age, stale, everything, unpin, dry_run = options
    size = options.size_limit(settings.max_size)
    if settings.origins["dir"] != "default" and not os.path.isdir(store.root):
        log.warning("there is no folder %s, so no store was pruned", store.root)

    def cannot_hit(row: Row) -> bool:
        """Return whether an entry is stale and can no longer hit.

        An entry that is stale only because its package was upgraded still hits, and the new
        version may well ask for most of the same kernels.
        """
        inspection = inspector.judge(row)
        return inspection.state is State.STALE and not inspection.would_hit

    with indexes(store) as opened:
        released = {*unpin, *(pins.read_all(store) if everything else ())}
        pruner = Pruner(store, opened, sorted(released), dry_run, report)
        pruner.begin()
        old_misses = Journal(store).prune(0 if everything else age, dry_run)
        if everything:
            pruner.remove()
        if age is not None:
            pruner.remove(where=Filter("last_used < ?", (time.time() - age,)))
        if stale:
            pruner.remove(test=cannot_hit)
        if size is not None:  # last, since the other criteria may have freed enough
            pruner.remove(down_to=size)
        pruned = pruner.finish()
    if size is not None and pruned.pinned and pruned.remaining_bytes > size:
        log.warning(
            "pins keep %s at %s, over its limit of %s; `kcache prune --unpin NAME` releases one",
            *(store.root, units.format_size(pruned.remaining_bytes), units.format_size(size)),
        )
    limits = [settings.header_cache_size, 0 if everything else max_size]
    pch_limit = min(limit for limit in limits if limit is not None)
    headers, header_bytes = PchFolder.of_user(pch_limit).trim(age, dry_run)
    return replace(pruned, misses=old_misses, headers=headers, header_bytes=header_bytes)
