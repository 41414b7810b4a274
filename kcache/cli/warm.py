from typing import Annotated

from typer import Argument, Option

from kcache.api import Cache
from kcache.cache.outcome import Outcome, Progress
from kcache.cli import shared
from kcache.cli.outcomes import exit_status, run_and_show
from kcache.cli.output import Output
from kcache.util.errors import UsageError


def command(
    sources: Annotated[
        list[str] | None, Argument(metavar="MANIFEST | RECORDING | PATTERN", hidden=True)
    ] = None,
    arch: shared.Arch = None,
    include: shared.Include = None,
    jobs: shared.Jobs = None,
    check: Annotated[
        bool, Option("--check", help="Build nothing; exit 1 if anything is missing or stale.")
    ] = False,
    misses: Annotated[
        bool, Option("--misses", help="Build what programs have missed, for the GPUs they had.")
    ] = False,
    from_store: Annotated[
        bool, Option("--from-store", help="Build the store's own requests, or a PATTERN's, again.")
    ] = False,
    used_within: Annotated[
        str | None,
        Option(metavar="AGE", help="With --from-store: only those used so lately (30d)."),
    ] = None,
    strict: shared.Strict = False,
    pin: Annotated[
        str | None,
        shared.pin_option("Protect these entries from prune, in place of the pin's earlier ones."),
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="URL", help="Compile on this Dask cluster.")
    ] = None,
    timeout: shared.Timeout = None,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> int:
    """Build every kernel of manifests and recordings.

    The default is the nearest kcache.toml, or pyproject.toml with [tool.kcache].
    """
    output = Output(as_json, quiet)
    pattern = None
    if from_store and sources:
        pattern, *sources = sources
        if sources:
            remedy = "quote it, so that the shell leaves it"
            raise UsageError(f"--from-store takes one pattern; {remedy}")
    with Cache(cache_dir, timeout=timeout) as cache:

        def work(progress: Progress) -> list[Outcome]:
            return cache.warm(
                *(sources or ()),
                arch=arch or (),
                include=include or (),
                jobs=jobs,
                check=check,
                pin=pin,
                scheduler=scheduler,
                progress=progress,
                misses=misses,
                from_store=pattern or from_store,
                used_within=used_within,
                strict=strict,
            )

        status = exit_status(run_and_show(output, work, cache.directory, lists_hits=False))
    if output.shows_text and not (status or check):
        from kcache.admin import advice

        if advice.is_due_after_warm(shared.assemble(cache_dir).stores):
            output.field("note", advice.HOW_TO_USE)
    if status and pin:
        output.error(f"the pin {pin!r} was left as it was")
    return status
