from collections.abc import Mapping
from typing import Annotated

from typer import Option

from kcache.admin import client_cache, statistics
from kcache.cli import shared
from kcache.cli.output import Output
from kcache.model.request import DEFAULT_CLIENT
from kcache.tools.pch_folder import PchFolder
from kcache.util import units
from kcache.util.errors import UsageError


def command(
    prometheus: Annotated[
        bool, Option("--prometheus", help="Print the text format for a node exporter.")
    ] = False,
    reset: Annotated[
        bool, Option("--reset", help="Zero the counts of hits, misses and bypasses first.")
    ] = False,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Show the store's size, and its hits and misses."""
    if prometheus and as_json:
        raise UsageError("give --prometheus or --json, not both")
    output = Output(as_json, quiet)
    components = shared.assemble(cache_dir)
    settings, stores = components.settings, components.stores
    found = statistics.of(stores.own, reset)
    if prometheus:
        output.write(statistics.prometheus(found, stores.own.root, settings.max_size))
        return
    hits, misses = found.hits, sum(found.misses_by_reason.values())

    output.field("store", stores.own.root)
    limit = units.format_size(settings.max_size)
    on_disk = units.format_size(found.disk_bytes)
    output.field("size", f"{units.format_size(found.size)} of {limit}; {on_disk} on disk")
    output.field("entries", _broken_down(found.entries_by_target))
    if found.pins:
        output.field("pinned", _broken_down(found.pins))
    output.field("hits", f"{hits:,}" + (f" ({hits / (hits + misses):.0%})" if hits else ""))
    output.field("misses", _broken_down(found.misses_by_reason))
    if found.bypassed:
        output.field("bypassed", _broken_down(found.bypassed))
    if found.uncacheable:
        output.field("options", _broken_down(found.uncacheable))
    if found.clients.keys() != {"cupy"}:
        for number, (client, counts) in enumerate(found.clients.items()):
            listed = ", ".join(f"{kind}: {count:,}" for kind, count in counts.items())
            output.field("" if number else "clients", f"{client} ({listed})")
    if found.guesses_built:
        output.field("ahead", f"{found.guesses_used:,} used of {found.guesses_built:,} built ahead")
    output.field("spent", f"{units.format_duration(found.seconds_compiling)} on compiling")
    output.field("saved", f"{units.format_duration(found.seconds_saved)} of compiling")
    pch_folder = PchFolder.of_user(settings.header_cache_size)
    usage = pch_folder.usage()
    if usage.headers:
        sizes = f"{units.format_size(usage.size)} of {units.format_size(pch_folder.limit)}"
        output.field("headers", f"{usage.headers:,} precompiled, {sizes}, in {pch_folder.folder}")
    cache = components.clients[DEFAULT_CLIENT].own_cache()
    files, size = client_cache.totals(cache)
    if files:
        contents = f"{units.count(files, 'file')}, {units.format_size(size)}"
        output.field("CuPy's own", f"{contents}, in {cache.folder}")
    output.result(
        store=stores.own.root,
        max_size=settings.max_size,
        entries=sum(found.entries_by_target.values()),
        misses=misses,
        header_cache={"folder": pch_folder.folder, "max_size": pch_folder.limit, **usage._asdict()},
        cupy_cache={"folder": cache.folder, "files": files, "size": size},
        **found._asdict(),
    )


def _broken_down(counts: Mapping[str, int]) -> str:
    parts = ", ".join(f"{name}: {number:,}" for name, number in counts.items())
    return f"{sum(counts.values()):,}" + (f" ({parts})" if parts else "")
