"""Notice that no program uses what was built, as when it runs without kcache."""

from collections.abc import Iterable

from kcache.admin.inspection import Inspection
from kcache.cache.lookup import Stores
from kcache.model.reasons import State
from kcache.store.counters import ADVISED, PROGRAM_USES
from kcache.store.index import Index

HOW_TO_USE = (
    "A program uses kcache only under `kcache run -- COMMAND`, after `kcache enable`, or through"
    " the library. Otherwise CuPy's own cache serves it, which does not notice an edited header."
)


def unused(stores: Stores, found: Iterable[Inspection]) -> list[Inspection]:
    """Return the store's fresh entries that no program is known to have used."""
    own = (x for x in found if x.state is State.FRESH and x.row.store == stores.own.root)
    return [each for each in own if not each.row.used]


def is_due_after_warm(stores: Stores) -> bool:
    """Return True once for a store, unless a program has used it."""
    with Index(stores.own) as index:
        counters = index.counters().keys()
    if is_due := stores.own.exists() and not counters & {ADVISED, PROGRAM_USES}:
        stores.usage_log.advised()
    return is_due
