import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from kcache.admin import catalog
from kcache.cli import shared
from kcache.cli.output import Output
from kcache.store import pins
from kcache.support import atomic, units
from kcache.support.errors import DamagedError, KcacheError, UsageError


def command(
    path: Annotated[str, typer.Argument(metavar="BUNDLE", hidden=True)],
    pattern: shared.Pattern = None,
    arch: shared.Arch = None,
    pin: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Only this pin's entries.", autocompletion=shared.complete_pin
        ),
    ] = None,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Write entries to one file, for `kcache import` elsewhere.

    A BUNDLE of - is standard output. PATTERN is as for `kcache list`.
    """
    from kcache.store import bundle

    output = Output(as_json, quiet)
    output.will_write(path)
    if path != "-" and not bundle.may_replace(path):
        raise UsageError(f"{path} exists and is not a bundle; the bundle's name comes first")
    pipeline = shared.open_pipeline(cache_dir)
    pinned = None if pin is None else pins.read(pipeline.store, pin).keys
    rows = catalog.rows(pipeline, pattern, arch or (), "name")
    chosen = {
        r.key: (pipeline.stores[r.store], r.address)
        for r in rows
        if pinned is None or r.key in pinned
    }
    if not chosen:
        raise KcacheError(
            "no entry matches, so no bundle was written; `kcache list` shows what there is"
        )
    if pinned and not pattern and not arch and (lost := len(pinned - chosen.keys())):
        raise KcacheError(f"the store lacks {units.count(lost, 'entry')} of the pin; warm it again")

    def files() -> Iterator[tuple[str, bytes]]:
        for key, (store, address) in sorted(chosen.items()):
            with suppress(DamagedError):
                if entry := store.read(address):
                    yield key, entry.file
                    continue
            raise KcacheError(f"entry {key[:12]} is damaged or gone; run `kcache verify --repair`")

    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        with open(sys.stdout.fileno() if path == "-" else path, "wb", closefd=path != "-") as pipe:
            bundle.write(pipe, files())
    else:
        with atomic.replacing(path) as stream:
            bundle.write(stream, files())
    output.line(f"Exported {units.count(len(chosen), 'entry')} to {path}")
    output.result(exported=len(chosen))
