import os
import sys
from typing import Annotated

from typer import Argument

from kcache.admin import shipping
from kcache.cli import shared
from kcache.cli.output import Output
from kcache.store import bundle
from kcache.util import filesystem, units
from kcache.util.errors import UsageError


def command(
    path: Annotated[str, Argument(metavar="BUNDLE", hidden=True)],
    pattern: shared.Pattern = None,
    arch: shared.Arch = None,
    pin: Annotated[str | None, shared.pin_option("Only this pin's entries, as a release.")] = None,
    sign: shared.Sign = None,
    with_data: shared.WithData = False,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Write entries to one file, for `kcache import` elsewhere.

    A BUNDLE of - is standard output. PATTERN is as for `kcache list`.
    """
    output = Output(as_json, quiet)
    shipping.check_flags(pin, sign)
    output.will_write(path)
    if path != "-" and not bundle.may_replace(path):
        raise UsageError(f"{path} exists and is not a bundle; the bundle's name comes first")
    stores = shared.assemble(cache_dir).stores
    chosen = shipping.Selection(stores, pattern, arch or (), pin)
    if not with_data:
        chosen.refuse_data()
    content = bundle.Bundle(None if pin is None else chosen.release(pin, sign), chosen)
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        with open(sys.stdout.fileno() if path == "-" else path, "wb", closefd=path != "-") as pipe:
            bundle.write(pipe, content)
    else:
        with filesystem.replacing(path) as stream:
            bundle.write(stream, content)
    output.line(f"Exported {units.count(len(chosen), 'entry')} to {path}")
    output.result(exported=len(chosen))
