"""What `stats` counts."""

from collections.abc import Callable
from typing import NamedTuple

from kcache.store import pins, usage
from kcache.store.files import Store
from kcache.store.index import Index


class Statistics(NamedTuple):
    """Of one store, since its index was made."""

    size: int
    entries_by_target: dict[str, int]
    pins: dict[str, int]  # the entries in each
    hits: int
    misses_by_reason: dict[str, int]
    bypassed: dict[str, int]  # by reason
    uncacheable: dict[str, int]  # the bypasses for `options`, by cause
    seconds_saved: float
    guesses_built: int
    guesses_used: int
    clients: dict[str, dict[str, int]]  # the hits, misses and bypassed of each


def of(store: Store) -> Statistics:
    with Index(store) as index:
        totals, counters = index.totals(), index.counters()

    def by_reason(kind: str) -> dict[str, int]:
        return {k.removeprefix(kind): int(n) for k, n in counters.items() if k.startswith(kind)}

    saved = counters.get(usage.SECONDS_SAVED, 0) - counters.get(usage.SECONDS_LOST, 0)
    return Statistics(
        sum(size for _, size in totals.values()),
        {target: entries for target, (entries, _) in totals.items()},
        {name: len(pin.keys) for name, pin in pins.read_all(store).items()},
        int(counters.get(usage.HITS, 0)),
        by_reason(usage.MISS),
        by_reason(usage.BYPASS),
        by_reason(usage.CAUSE),
        max(0, round(saved, 3)),
        int(counters.get(usage.GUESSES_BUILT, 0)),
        int(counters.get(usage.GUESSES_USED, 0)),
        _by_client(by_reason),
    )


def _by_client(counters: Callable[[str], dict[str, int]]) -> dict[str, dict[str, int]]:
    kinds = {"hits": usage.HITS, "misses": usage.MISS, "bypassed": usage.BYPASS}
    cupy = {kind: sum(counters(start).values()) for kind, start in kinds.items()}
    clients = {"cupy": cupy}
    for name, number in sorted(counters(usage.CLIENT).items()):
        client, _, kind = name.rpartition(" ")
        if kind in kinds:
            clients.setdefault(client, dict.fromkeys(kinds, 0))[kind] = number
            cupy[kind] -= number
    return {client: counts for client, counts in clients.items() if any(counts.values())}
