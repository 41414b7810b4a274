from collections.abc import Mapping

from kcache.cli import shared
from kcache.cli.output import Output
from kcache.store import ledger, pins
from kcache.store.index import Index
from kcache.support import units


def command(
    cache_dir: shared.CacheDir = None, as_json: shared.Json = False, quiet: shared.Quiet = False
) -> None:
    """Show the store's size, and its hits and misses."""
    output = Output(as_json, quiet)
    pipeline = shared.open_pipeline(cache_dir)
    with Index(pipeline.store) as index:
        totals, counters = index.totals(), index.counters()
    targets = {arch: entries for arch, (entries, _) in totals.items()}
    size, limit = sum(size for _, size in totals.values()), pipeline.settings.max_size
    hits, saved = counters.get(ledger.HITS, 0), counters.get(ledger.SECONDS_SAVED, 0)
    misses, bypassed = (
        {name.removeprefix(kind): int(n) for name, n in counters.items() if name.startswith(kind)}
        for kind in (ledger.MISS, ledger.BYPASS)
    )
    pinned = {name: len(pin.keys) for name, pin in pins.read_all(pipeline.store).items()}

    output.field("store", pipeline.store.root)
    output.field("size", f"{units.format_size(size)} of {units.format_size(limit)}")
    output.field("entries", _broken_down(targets))
    if pinned:
        output.field("pinned", _broken_down(pinned))
    output.field(
        "hits", f"{hits:,}" + (f" ({hits / (hits + sum(misses.values())):.0%})" if hits else "")
    )
    output.field("misses", _broken_down(misses))
    if bypassed:
        output.field("bypassed", _broken_down(bypassed))
    output.field("saved", f"{units.format_duration(saved)} of compiling")
    output.result(
        store=pipeline.store.root,
        size=size,
        max_size=limit,
        entries=sum(targets.values()),
        entries_by_target=targets,
        pins=pinned,
        hits=hits,
        misses=sum(misses.values()),
        misses_by_reason=misses,
        bypassed=bypassed,
        seconds_saved=round(saved, 3),
    )


def _broken_down(counts: Mapping[str, int]) -> str:
    parts = ", ".join(f"{name}: {number:,}" for name, number in counts.items())
    return f"{sum(counts.values()):,}" + (f" ({parts})" if parts else "")
