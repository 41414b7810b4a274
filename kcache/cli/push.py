from kcache.cli import shared
from kcache.cli.output import Output
from kcache.util import units
from kcache.util.errors import UsageError


def command(
    cache_dir: shared.CacheDir = None, as_json: shared.Json = False, quiet: shared.Quiet = False
) -> int:
    """Upload the entries that the remote lacks."""
    from kcache.store.remote import Remote

    output = Output(as_json, quiet)
    components = shared.assemble(cache_dir)
    settings, stores = components.settings, components.stores
    if not settings.remote:
        remedy = "set KCACHE_REMOTE to s3://bucket/prefix or file:///folder"
        raise UsageError(f"no remote is set; {remedy}")
    result = Remote(settings.remote, settings.remote_timeout).push(stores.own)
    pushed = f"{units.count(result.pushed, 'entry')} ({units.format_size(result.pushed_bytes)})"
    output.line(f"Pushed {pushed}, {result.present} there already; remote: {settings.remote}")
    output.result(**result._asdict())
    if result.damaged:
        damaged = units.count(result.damaged, "damaged entry")
        output.error(f"left out {damaged}; run `kcache verify --repair`")
        return 1
    return 0
