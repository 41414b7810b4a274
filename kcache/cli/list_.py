import json
import sys
import time
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

from typer import Option

from kcache.admin import queries
from kcache.admin.inspection import Inspector
from kcache.admin.shipping import describe_pin
from kcache.cli import releases, shared
from kcache.cli.output import Output, kind_tag, one_line, timestamp, tool_tag, width
from kcache.model.reasons import State
from kcache.model.request import IncludeContext
from kcache.store.index import ORDERS, Row
from kcache.util import units
from kcache.util.errors import UsageError, suggestion
from kcache.util.logs import log


def command(
    pattern: shared.Pattern = None,
    arch: shared.Arch = None,
    pin: Annotated[str | None, shared.pin_option("Only this pin's, and a summary of it.")] = None,
    client: shared.Client = None,
    stale: Annotated[
        bool, Option("--stale", help="Only entries whose inputs have changed.")
    ] = False,
    sort: Annotated[
        str,
        Option(
            metavar="ORDER",
            help="used, size, name or built.",
            autocompletion=shared.complete_from(*ORDERS),
        ),
    ] = "used",
    limit: Annotated[int | None, Option(metavar="N", min=0, help="Show at most N.")] = None,
    remote: Annotated[bool, Option("--remote", help="List the remote's releases instead.")] = False,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """List the entries of the store and its layers.

    PATTERN is a part of a name, a glob, or the start of a key.
    """
    if sort not in ORDERS:
        raise UsageError(f"can't sort by {sort!r}; {suggestion(sort, ORDERS)}")
    limit = limit and min(limit, sys.maxsize)
    output = Output(as_json, quiet)
    output.closed_pipe_status = 0
    components = shared.assemble(cache_dir)
    if remote:
        if arch or pin is not None or client or stale or sort not in ("used", "name"):
            raise UsageError(
                "--remote lists releases by name, so it takes only PATTERN and --limit"
            )
        releases.show_remote(output, components, pattern or "", limit)
        return
    stores, clients = components.stores, components.clients
    rows = queries.rows(stores, pattern, arch or (), sort, None if stale or client else limit, pin)
    if client:
        rows = (row for row in rows if row.client.lower() == client.lower())
    if stale:
        inspector = Inspector(stores, clients)
        rows = (row for row in rows if inspector.judge(row).state is State.STALE)
    totals = queries.totals(stores)
    contents, signer, lacking = (None, None, 0) if pin is None else describe_pin(stores, pin)
    if as_json:
        summary: dict[str, Any] = {"total_entries": totals[0], "total_bytes": totals[1]}
        if contents and signer:
            summary["release"] = releases.fields(pin, contents, signer) | {"lacking": lacking}
        _print_json(output, islice(rows, limit), summary)
    else:
        _print_table(output, islice(rows, limit), list(stores.by_root), *totals)
        if contents and signer:
            releases.print_summary(output, pin, contents, signer)
    if lacking:
        log.warning("the pin lacks %s; warm or pull it again", units.count(lacking, "entry"))


def fields(row: Row) -> dict[str, Any]:
    plain = ("key", "request", "name", "defines", "arch", "emit", "size", "hits", "store")
    times = {"last_used": timestamp(row.last_used), "built": timestamp(row.built)}
    context = row.context or IncludeContext()
    asker = {"tool": context.tool, "client": context.client}
    refused = {"refused": bool(row.failed)}
    return {name: getattr(row, name) for name in plain} | times | asker | refused


def _print_json(output: Output, rows: Iterator[Row], summary: dict[str, Any]) -> None:
    """Print the JSON object in pieces, since a store may have too many rows to keep in memory."""
    first = list(islice(rows, 500))  # read first, so an early failure prints only the error object
    output.write(json.dumps(summary).removesuffix("}") + ', "entries": [')
    output.write(", ".join(json.dumps(fields(row)) for row in first))
    while some := list(islice(rows, 500)):
        output.write("".join(f", {json.dumps(fields(row))}" for row in some))
    output.write("]}\n")


def _print_table(
    output: Output, rows: Iterator[Row], stores: list[str], entries: int, size: int
) -> None:
    labels = {root: f"L{number}" if number else "own" for number, root in enumerate(stores)}
    has_layers = len(stores) > 1
    name_width = min(width(), 120) - (53 if has_layers else 49)

    def line(key: str, name: str, arch: str, size: str, hits: str, used: str, store: str) -> None:
        cells = f"{key:<12.12} {name:<{name_width}} {arch:<11} {size:>9} {hits:>5} {used:>7}"
        output.line(f"{cells} {store}" if has_layers else cells)

    shown = shown_size = 0
    now = time.time()
    for row in rows:
        if not shown:
            line("KEY", "NAME", "TARGET", "SIZE", "HITS", "IDLE", "IN")
        shown, shown_size = shown + 1, shown_size + row.size
        hits = str(row.hits) if row.hits < 100_000 else f"{min(row.hits // 1000, 9999)}k"
        used = units.format_duration(max(0, round(now - row.last_used)))
        tags = tool_tag((row.context or IncludeContext()).tool)
        tags = tags if row.rebuildable else kind_tag(row.client, row.emit)
        tags += " [error]" if row.failed else ""
        name = _fitted(row.label, tags, name_width)
        line(row.key, name, row.arch, units.format_size(row.size), hits, used, labels[row.store])
    total = f"{units.count(entries, 'entry')}, {units.format_size(size)}"
    part = f"{shown:,} shown, {units.format_size(shown_size)}; in all " if shown != entries else ""
    output.line(part + total if entries else f"No entries in {stores[0]}")
    for root in stores if has_layers else ():
        output.line(f"{labels[root]}: {root}")


def _fitted(name: str, tags: str, room: int) -> str:
    """Return a name and its tags in `room` characters. The tags give way first, but for [error]."""
    shortest = " [error]" * tags.endswith("[error]")
    last_word = f" [{tags.replace('[', ' ').split()[-1]}" if tags else ""
    for each in (tags, last_word, f"{last_word[:5]}..]" if tags and not shortest else shortest):
        if len(one_line(name)) + len(each) <= room:
            return one_line(name) + each
    return one_line(name, room - len(shortest)) + shortest
