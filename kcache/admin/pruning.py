"""Which entries `prune` removes, and in which order. `store/prune.py` does the removing."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kcache.admin.inspection import Inspector
from kcache.model.reasons import State
from kcache.store import pins
from kcache.store.files import Store
from kcache.store.index import Filter, Index, Row
from kcache.store.prune import Pruned, Pruner


class Criteria(NamedTuple):
    """They add up. With none of the first three, the store is kept to its configured size."""

    max_size: int | None = None
    older_than: float | None = None
    stale: bool = False
    everything: bool = False
    unpin: Iterable[str] = ()


def prune(
    store: Store,
    inspector: Inspector,
    criteria: Criteria,
    configured_size: int,
    dry_run: bool,
    report: Callable[[Row], None],
) -> Pruned:
    """`report` is told of each entry that goes."""
    size, age, stale, everything, unpin = criteria
    if size is None and age is None and not stale:
        size = configured_size
    with Index(store) as index:
        released = {*unpin, *(pins.read_all(store) if everything else ())}
        pruner = Pruner(index, sorted(released), dry_run, report)
        pruner.begin()
        if everything:
            pruner.remove()
        if age is not None:
            pruner.remove(where=Filter("last_used < ?", (time.time() - age,)))
        if stale:
            pruner.remove(test=lambda row: inspector.judge(row).state is State.STALE)
        if size is not None:  # last, since the others may have made room enough
            pruner.remove(down_to=size)
        return pruner.finish()
