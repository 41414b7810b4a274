"""Notice that no program uses what was built, as when it runs without kcache."""

from collections.abc import Iterable

from kcache.admin.inspection import Inspection
from kcache.cache.lookup import Stores
from kcache.model.reasons import State
from kcache.store import usage
from kcache.store.index import Index, indexes

HOW_TO_USE = (
    "A program uses kcache only under `kcache run -- COMMAND`, after `kcache enable`, or through"
    " the library. Otherwise CuPy's own cache serves it, which does not notice an edited header."
)


def unused(stores: Stores, found: Iterable[Inspection]) -> list[Inspection]:
    """Return the store's fresh entries that no program is known to have used."""

    def has_earlier_hits(each: Inspection) -> bool:  # 0.3.0 did not tell programs from commands
        return bool(each.entry and each.entry.clock_macros is None and each.row.hits)

    own = (x for x in found if x.state is State.FRESH and x.row.store == stores.own.root)
    with Index(stores.own) as index:
        return [
            x for x in own if not (has_earlier_hits(x) or index.is_used_by_a_program(x.row.key))
        ]


def is_due_after_warm(stores: Stores) -> bool:
    """Return True once for a store, unless a program has used it."""
    with indexes(stores.own) as opened:
        counters = {name for index in opened for name in index.counters()}
    if is_due := bool(opened) and not counters & {usage.ADVISED, usage.PROGRAM_USES}:
        stores.usage_log.advised()
    return is_due
