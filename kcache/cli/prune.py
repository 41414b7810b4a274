from dataclasses import asdict
from typing import Annotated

from typer import Option

from kcache.admin import client_cache, prune
from kcache.admin.inspection import Inspector
from kcache.cli import shared
from kcache.cli.output import Output, one_line
from kcache.model.request import DEFAULT_CLIENT
from kcache.store.index import Row
from kcache.util import units


def command(
    max_size: Annotated[
        str | None,
        Option(
            metavar="SIZE", help="Remove the least recently used, down to this size (500M, 5G)."
        ),
    ] = None,
    older_than: Annotated[
        str | None,
        Option(metavar="AGE", help="Remove what has not been used for this long (12h, 30d)."),
    ] = None,
    stale: Annotated[
        bool, Option("--stale", help="Remove entries whose inputs have changed.")
    ] = False,
    name: Annotated[
        str | None,
        Option(
            metavar="PATTERN",
            help="Only the entries that `kcache list PATTERN` shows.",
            autocompletion=shared.complete_name,
        ),
    ] = None,
    client: shared.Client = None,
    unpin: Annotated[
        list[str] | None,
        Option(
            metavar="GLOB", help="Release these pins first.", autocompletion=shared.complete_pin
        ),
    ] = None,
    keep_pins: Annotated[
        int | None,
        Option(metavar="N", min=0, help="Release all pins but the N last pulled or warmed."),
    ] = None,
    everything: Annotated[
        bool, Option("--all", help="Remove every entry, pin and precompiled header.")
    ] = False,
    cupy_cache: Annotated[
        bool, Option("--cupy-cache", help="Prune CuPy's own cache folder, and not the store.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List what would go; remove nothing.")
    ] = False,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> int:
    """Remove entries and debris.

    With nothing chosen, it keeps the store to the configured size (default: 5 GiB).
    """
    output = Output(as_json, quiet)
    components = shared.assemble(cache_dir)
    settings, stores, clients = components.settings, components.stores, components.clients
    options = prune.PruneOptions(
        None if max_size is None else units.parse_size(max_size),
        None if older_than is None else units.parse_duration(older_than),
        stale,
        everything,
        unpin or (),
        dry_run,
        name,
        client,
        keep_pins,
    )

    def report(row: Row) -> None:
        if dry_run:
            size = units.format_size(row.size)
            output.line(f"{row.key[:12]} {size:>9} {row.arch:<6} {one_line(row.label, 45)}")

    def report_file(file: client_cache.CachedFile) -> None:
        if dry_run:
            output.line(f"{units.format_size(file.size):>9} {file.path}")

    if cupy_cache:
        cache = clients[DEFAULT_CLIENT].own_cache()
        result = client_cache.prune(cache, options, settings.max_size, report_file)
    else:
        result = prune.prune(stores.own, Inspector(stores, clients), options, settings, report)
    noun = "file" if cupy_cache else "entry"
    removed = "Would remove" if dry_run else "Removed"
    for pin in result.unpinned:
        output.line(f"{'Would release' if dry_run else 'Released'} the pin {pin!r}")
    freed = units.format_size(result.freed_bytes)
    debris = f" and {units.count(result.debris, 'leftover')}" if result.debris else ""
    left = f"{result.remaining:,} ({units.format_size(result.remaining_bytes)})"
    left += f"; {units.format_size(result.disk_bytes)} on disk" if result.disk_bytes else ""
    output.line(f"{removed} {units.count(result.removed, noun)} ({freed}){debris}, leaving {left}")
    if result.misses:
        output.line(f"{removed} {units.count(result.misses, 'miss')} from the journal")
    if result.headers:
        headers = units.count(result.headers, "precompiled header")
        output.line(f"{removed} {headers} ({units.format_size(result.header_bytes)})")
    if result.pinned:
        spared = units.count(result.pinned, "pinned entry")
        output.line(f"Spared {spared}; --unpin NAME releases a pin")
    output.result(**asdict(result), dry_run=dry_run)
    if result.undeletable:
        path, why = next(iter(result.undeletable.items()))
        undeletable = units.count(len(result.undeletable), noun)
        output.error(f"can't remove {undeletable} ({why}), such as {path}")
        return 1
    return 0
