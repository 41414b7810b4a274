"""The body of `kcache run`. It imports no typer, so that `__main__` can call it directly."""

from typing import NoReturn

from kcache.cli.output import Output
from kcache.inputs import settings
from kcache.launch import command
from kcache.support import units
from kcache.support.errors import KcacheError


def run(
    output: Output, program: list[str], record: str | None, frozen: bool, cache_dir: str | None
) -> NoReturn:
    try:
        report = command.run(settings.load(dir=cache_dir, frozen=frozen or None), program, record)
    except command.CannotStart as error:
        raise SystemExit(output.failure(str(error), error.status)) from None
    if report.recorded is not None:
        output.note(f"kcache: {units.count(report.recorded, 'kernel')} in {record}")
    if report.failure:
        raise KcacheError(report.failure)
    if report.warning:
        Output().note(f"kcache: warning: {report.warning}")

    from kcache.launch import supervisor

    supervisor.exit_like(report.status)
