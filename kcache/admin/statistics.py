"""A store's totals and counts, for `stats`: as values, or in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kcache.store import pins, usage
from kcache.store.files import Store
from kcache.store.index import indexes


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
    entries, size = Counter[str](), 0
    counters: dict[str, float] = {}
    with indexes(store) as opened:
        for index in opened:
            if reset:
                index.reset_counters()
            for target, (number, their_size) in index.totals().items():
                entries[target] += number
                size += their_size
            for name, amount in index.counters().items():
                counters[name] = counters.get(name, 0) + amount
    saved = counters.get(usage.SECONDS_SAVED, 0) - counters.get(usage.SECONDS_LOST, 0)
    return Statistics(
        size,
        store.disk_bytes(),
        dict(entries),
        {name: len(pin.keys) for name, pin in pins.read_all(store).items()},
        int(counters.get(usage.HITS, 0)),
        usage.counts_starting(counters, usage.MISS),
        usage.counts_starting(counters, usage.BYPASS),
        usage.counts_starting(counters, usage.CAUSE),
        max(0, round(saved, 3)),
        round(counters.get(usage.SECONDS_COMPILING, 0), 3),
        int(counters.get(usage.SPECULATIVE_BUILT, 0)),
        int(counters.get(usage.SPECULATIVE_USED, 0)),
        usage.counts_by_client(counters),
        usage.breakdown(counters),
    )


_Samples = Iterable[tuple[Mapping[str, str], float]]  # each a value with its labels


def prometheus(found: Statistics, store: str, max_size: int) -> Iterator[str]:
    """Yield the lines for a node exporter's text file. Every sample is labelled with `store`."""

    def metric(name: str, meaning: str, samples: _Samples) -> Iterator[str]:
        yield f"# HELP kcache_{name} {meaning}"
        yield f"# TYPE kcache_{name} {'counter' if name.endswith('_total') else 'gauge'}"
        for labels, value in samples:
            pairs = (f'{k}="{_escaped(v)}"' for k, v in {"store": store, **labels}.items())
            yield f"kcache_{name}{{{','.join(pairs)}}} {value}"

    def by(label: str, counts: Mapping[str, int], **others: str) -> _Samples:
        return [(others | {label: name}, count) for name, count in counts.items()]

    def by_client(counted: str, label: str) -> _Samples:
        for client, counts in found.breakdown.items():
            yield from by(label, counts[counted], client=client)

    entries = sum(found.entries_by_target.values())
    yield from metric("size_bytes", "The size of the stored files.", [({}, found.size)])
    yield from metric("disk_bytes", "What the store takes on disk.", [({}, found.disk_bytes)])
    yield from metric("max_size_bytes", "The max_size setting.", [({}, max_size)])
    yield from metric("entries", "Stored entries and artifacts.", [({}, entries)])
    yield from metric("pin_entries", "The entries of each pin.", by("pin", found.pins))
    yield from metric("hits_total", "Lookups that hit.", by_client("hits", "origin"))
    yield from metric("misses_total", "Lookups that missed.", by_client("misses", "reason"))
    yield from metric("bypasses_total", "Compiles not cached.", by_client("bypassed", "reason"))
    yield from metric("saved_seconds", "Compile time saved.", [({}, found.seconds_saved)])
    spent: _Samples = [({}, found.seconds_compiling)] if found.seconds_compiling else []
    yield from metric("compile_seconds_total", "Time spent compiling.", spent)


def _escaped(label: str) -> str:
    valid = label.encode(errors="backslashreplace").decode()  # a path may not be UTF-8
    return valid.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
