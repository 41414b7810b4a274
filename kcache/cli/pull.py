import time
from typing import Annotated

from typer import Argument

from kcache.admin import shipping
from kcache.cli import shared
from kcache.cli.output import Output
from kcache.store.bundle import Bundle
from kcache.util import units
from kcache.util.errors import DamagedError, KcacheError, UntrustedError


def command(
    name: Annotated[str, Argument(metavar="NAME", hidden=True, autocompletion=shared.complete_pin)],
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Fetch a release from the remote, all or nothing, and pin it.

    To roll back, pull the older name.
    """
    output, started = Output(as_json, quiet), time.time()
    shipping.check_flags(name, None)
    components = shared.assemble(cache_dir)
    settings, stores = components.settings, components.stores
    transfer = shipping.connect(settings)
    try:
        release = transfer.release(name)
        content = Bundle(release, transfer.files(release, stores.own))
        added = shipping.add(settings, stores, content, name, started)
    except (DamagedError, UntrustedError) as error:
        raise KcacheError(f"refusing the release {name!r}: {error}. Nothing was pulled.") from None
    pulled = f"Pulled {units.count(added.written, 'entry')}, {added.present} there already"
    output.line(f"{pulled}, and pinned them as {name!r}; store: {settings.dir}")
    output.result(pulled=added.written, present=added.present, pin=name)
