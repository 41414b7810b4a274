from typing import Annotated

from kcache.cli import shared
from kcache.cli.output import Output
from kcache.cli.parameters import Argument, Option
from kcache.inputs import settings
from kcache.launch import command as launch
from kcache.support import units
from kcache.support.errors import KcacheError


def command(
    program: Annotated[list[str], Argument(metavar="COMMAND", hidden=True)],
    record: Annotated[
        str | None,
        Option(metavar="FILE", help="Add each kernel that it asks for to this recording."),
    ] = None,
    frozen: Annotated[bool, Option("--frozen", help="Make any compile an error.")] = False,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> int:
    """Run a CuPy program, with its compiles going through kcache.

    For example: kcache run --frozen -- python app.py
    """
    output = Output(as_json, quiet)
    try:
        report = launch.run(settings.load(dir=cache_dir, frozen=frozen or None), program, record)
    except launch.CannotStart as error:
        return output.failure(str(error), error.status)
    if report.recorded is not None:
        output.note(f"kcache: {units.count(report.recorded, 'kernel')} in {record}")
    if report.failure:
        raise KcacheError(report.failure)
    if report.warning:
        Output().note(f"kcache: warning: {report.warning}")

    from kcache.launch import supervisor

    return supervisor.pass_on(report.status)
