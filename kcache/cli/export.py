import os
import sys
from typing import Annotated

from typer import Argument, Option

from kcache.admin import queries
from kcache.cli import shared
from kcache.cli.output import Output
from kcache.util import filesystem, units
from kcache.util.errors import UsageError


def command(
    path: Annotated[str, Argument(metavar="BUNDLE", hidden=True)],
    pattern: shared.Pattern = None,
    arch: shared.Arch = None,
    pin: Annotated[
        str | None,
        Option(metavar="NAME", help="Only this pin's entries.", autocompletion=shared.complete_pin),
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
    stores = shared.assemble(cache_dir).stores
    chosen = queries.rows_to_export(stores, pattern, arch or (), pin)
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        with open(sys.stdout.fileno() if path == "-" else path, "wb", closefd=path != "-") as pipe:
            bundle.write(pipe, queries.entry_files(stores, chosen))
    else:
        with filesystem.replacing(path) as stream:
            bundle.write(stream, queries.entry_files(stores, chosen))
    output.line(f"Exported {units.count(len(chosen), 'entry')} to {path}")
    output.result(exported=len(chosen))
