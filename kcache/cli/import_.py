import sys
import time
from typing import Annotated

from typer import Argument

from kcache.admin import shipping
from kcache.cli import shared
from kcache.cli.output import Output
from kcache.store import bundle
from kcache.util import units
from kcache.util.errors import DamagedError, KcacheError, UntrustedError, UsageError
from kcache.util.logs import log


def command(
    path: Annotated[str, Argument(metavar="BUNDLE", hidden=True)],
    pin: Annotated[
        str | None, shared.pin_option("Pin its entries, in place of the pin's earlier ones.")
    ] = None,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Check a bundle, then add its entries to the store.

    A BUNDLE of - is standard input.
    """
    output, started = Output(as_json, quiet), time.time()
    shipping.check_flags(pin, None)
    components = shared.assemble(cache_dir)
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb") as stream:
            content = bundle.read(stream)
            added = shipping.add(components.settings, components.stores, content, pin, started)
    except (DamagedError, UntrustedError) as error:
        raise KcacheError(f"refusing the bundle: {error}. Nothing was imported.") from None
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    if content.release and pin not in (None, content.release.name):
        log.warning("the bundle holds the release %r, now pinned as %r", content.release.name, pin)
    imported = f"Imported {units.count(added.written, 'entry')}, {added.present} there already"
    pinned = "" if pin is None else f", and pinned them as {pin!r}"
    output.line(f"{imported}{pinned}; store: {components.settings.dir}")
    output.result(imported=added.written, present=added.present, **({"pin": pin} if pin else {}))
