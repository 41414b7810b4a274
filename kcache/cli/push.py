from typing import Annotated

from typer import Option

from kcache.admin import program_data, shipping
from kcache.cli import shared
from kcache.cli.output import Output
from kcache.store.object_transfer import ObjectTransfer
from kcache.util import units
from kcache.util.errors import UsageError
from kcache.util.logs import log


def command(
    pin: Annotated[
        str | None, shared.pin_option("Upload only this pin, as a release for `kcache pull`.")
    ] = None,
    sign: shared.Sign = None,
    force: Annotated[
        bool, Option("--force", help="Replace another release that has this name.")
    ] = False,
    with_data: shared.WithData = False,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> int:
    """Upload the entries that the remote lacks."""
    output = Output(as_json, quiet)
    shipping.check_flags(pin, sign)
    components = shared.assemble(cache_dir)
    settings, stores = components.settings, components.stores
    transfer = shipping.connect(settings, may_create=True)
    if pin is None:
        if not isinstance(transfer, ObjectTransfer):
            raise UsageError("a lookup never asks a registry, so it takes only releases; add --pin")
        if not with_data:
            program_data.refuse(stores.own.heads(transfer.lacking(stores.own)[0]))
        result = transfer.push_all(stores.own)
        for layer in stores.layers:
            if left := transfer.lacking(layer)[0]:
                entries = units.count(len(left), "entry")
                log.warning(
                    "left out %s of the layer %s; --pin takes those too", entries, layer.root
                )
    else:
        chosen = shipping.Selection(stores, None, (), pin)
        if not with_data:
            chosen.refuse_data()
        result = transfer.push(chosen.release(pin, sign), chosen.read, force)
    pushed = f"{units.count(result.pushed, 'entry')} ({units.format_size(result.pushed_bytes)})"
    named = "" if pin is None else f", as the release {pin!r}"
    output.line(
        f"Pushed {pushed}, {result.present} there already{named}; remote: {settings.remote}"
    )
    fields = result._asdict() | ({"pin": pin} if pin else {})
    if result.digest:
        output.line(f"Image: {settings.remote.removeprefix('oci://')}@{result.digest}")
    else:
        del fields["digest"]
    output.result(**fields)
    if result.damaged:
        damaged = units.count(result.damaged, "damaged entry")
        output.error(f"left out {damaged}; run `kcache verify --repair`")
        return 1
    return 0
