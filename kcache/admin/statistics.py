"""A store's totals and counts, for `stats`: as values, or in Prometheus's text format."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kcache.store import counters, pins
from kcache.store.database import storable
from kcache.store.files import Store
from kcache.store.index import Index


class Statistics(NamedTuple):
    """One store's totals, and its counts since they were last reset. The names appear in JSON."""

    size: int
    disk_bytes: int
    entries_by_target: dict[str, int]
    pins: dict[str, int]  # the number of entries in each pin
    hits: int
    misses_by_reason: dict[str, int]
    bypassed: dict[str, int]  # by reason
    uncacheable: dict[str, int]  # calls bypassed for an unsupported option or input, by cause
    seconds_saved: float
    seconds_compiling: float
    guesses_built: int  # speculative compiles
    guesses_used: int  # speculative compiles that a program then asked for
    clients: dict[str, dict[str, int]]  # each client's hits, misses and bypasses
    # Each client's hits by origin, and its misses and bypasses by reason.
    breakdown: dict[str, dict[str, dict[str, int]]]


def of(store: Store, reset: bool = False) -> Statistics:
    """Return a store's statistics. With `reset`, first zero its counts."""
    with Index(store) as index:
        if reset:
            index.reset_counters()
        totals, counts = index.totals(), index.counters()
    saved = counts.get(counters.SECONDS_SAVED, 0) - counts.get(counters.SECONDS_LOST, 0)
    return Statistics(
        sum(size for _, size in totals.values()),
        store.disk_bytes(),
        {target: entries for target, (entries, _) in totals.items()},
        {name: len(pin.keys) for name, pin in pins.read_all(store).items()},
        int(counts.get(counters.HITS, 0)),
        counters.counts_starting(counts, counters.MISS),
        counters.counts_starting(counts, counters.BYPASS),
        counters.counts_starting(counts, counters.CAUSE),
        max(0, round(saved, 3)),
        round(counts.get(counters.SECONDS_COMPILING, 0), 3),
        int(counts.get(counters.SPECULATIVE_BUILT, 0)),
        int(counts.get(counters.SPECULATIVE_USED, 0)),
        counters.counts_by_client(counts),
        counters.breakdown(counts),
    )


def prometheus(found: Statistics, store: str, max_size: int) -> bytes:
    """Return the text file for a node exporter. Every sample is labelled with `store`."""
    from prometheus_client import CollectorRegistry, generate_latest
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    def by_client(counted: str) -> dict[tuple[str, ...], float]:
        rows = ((client, counts[counted]) for client, counts in found.breakdown.items())
        return {(client, label): n for client, counts in rows for label, n in counts.items()}

    by_pin = {(name,): entries for name, entries in found.pins.items()}
    spent = {(): found.seconds_compiling} if found.seconds_compiling else {}
    metrics: list[tuple[str, str, str, Mapping[Any, float]]] = [  # name, help, labels, samples
        ("size_bytes", "The size of the stored files.", "", {(): found.size}),
        ("disk_bytes", "What the store takes on disk.", "", {(): found.disk_bytes}),
        ("max_size_bytes", "The max_size setting.", "", {(): max_size}),
        ("entries", "Stored entries.", "", {(): sum(found.entries_by_target.values())}),
        ("pin_entries", "The entries of each pin.", "pin", by_pin),
        ("hits_total", "Lookups that hit.", "client origin", by_client("hits")),
        ("misses_total", "Lookups that missed.", "client reason", by_client("misses")),
        ("bypasses_total", "Compiles not cached.", "client reason", by_client("bypassed")),
        ("saved_seconds", "Compile time saved.", "", {(): found.seconds_saved}),
        ("compile_seconds_total", "Time spent compiling.", "", spent),
    ]

    class Metrics(CollectorRegistry):
        def collect(self) -> Iterator[CounterMetricFamily | GaugeMetricFamily]:
            for name, meaning, labels, samples in metrics:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = kind(f"kcache_{name}", meaning, labels=["store", *labels.split()])
                for values, number in samples.items():
                    family.add_metric([storable(value) for value in (store, *values)], number)
                yield family

    return generate_latest(Metrics())
