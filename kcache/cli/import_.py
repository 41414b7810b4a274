import sys
from typing import Annotated

from typer import Argument

from kcache.cli import shared
from kcache.cli.output import Output
from kcache.util import units
from kcache.util.errors import UsageError


def command(
    path: Annotated[str, Argument(metavar="BUNDLE", hidden=True)],
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Check a bundle, then add its entries to the store.

    A BUNDLE of - is standard input.
    """
    from kcache.store import bundle

    output = Output(as_json, quiet)
    store = shared.assemble(cache_dir).stores.own
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb") as stream:
            result = bundle.read(stream, store)
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    imported = units.count(result.imported, "entry")
    output.line(f"Imported {imported}, {result.present} there already; store: {store.root}")
    output.result(**result._asdict())
