from typing import Annotated

from typer import Argument, Context, Option

from kcache import settings
from kcache.cli import shared
from kcache.cli.output import Output
from kcache.run import command as launch
from kcache.run.checks import Checks
from kcache.util import units
from kcache.util.errors import UsageError

_METAVARS = {"--allow": "PATTERN", "--folder": "NAME", "--pin": "NAME"}


def _complete_library() -> list[str]:
    from kcache.folders.libraries import LIBRARIES

    return list(LIBRARIES)


def command(
    ctx: Context,
    program: Annotated[list[str], Argument(metavar="COMMAND", hidden=True)],
    record: Annotated[
        str | None,
        Option(metavar="FILE", help="Add each kernel that it asks for to this recording."),
    ] = None,
    folder: Annotated[
        list[str] | None,
        Option(
            metavar="NAME|PATH",
            help="Record this library's cache folder too, such as vllm's, warp's or jax's.",
            autocompletion=_complete_library,
        ),
    ] = None,
    pin: Annotated[
        str | None, shared.pin_option("Put this release's folders in place first.")
    ] = None,
    warm: Annotated[
        list[str] | None,
        Option(
            metavar="RECORDING", help="Build this recording on idle cores, ahead of the program."
        ),
    ] = None,
    frozen: Annotated[
        bool, Option("--frozen", help="Fail on CuPy's misses, and warn of any other.")
    ] = False,
    audit: Annotated[
        bool,
        Option("--audit", help="Compile what is missing, list it, and exit 1 if anything was."),
    ] = False,
    strict: shared.Strict = False,
    allow: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Let these kernels, or this client's, miss in a check."),
    ] = None,
    report_file: Annotated[
        str | None,
        Option("--report", metavar="FILE", help="Write the run's hits and misses here, as JSON."),
    ] = None,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> int:
    """Run a program, with its compiles going through kcache.

    It serves CuPy, Triton, torch.compile, JAX, and every call to NVRTC and nvJitLink. An audit also
    counts runs of nvcc and ptxas, and the driver's JIT. Statically linked compilers are not seen.

    For example: kcache run --frozen -- python app.py
    """
    output = Output(as_json, quiet)
    # `app.main` prints errors as JSON if it saw --json, but that may have been the program's.
    ctx.obj.as_json = as_json
    values = {"--record": [record], "--report": [report_file], "--cache-dir": [cache_dir]}
    for flag, given in (
        values | {"--warm": warm, "--allow": allow, "--folder": folder, "--pin": [pin]}
    ).items():
        if taken := next((x for x in given or () if x and x.startswith("--")), None):
            example = f"kcache run {flag} {_METAVARS.get(flag, 'PATH')} -- COMMAND"
            raise UsageError(f"{flag} needs a value before {taken}, as in `{example}`")
    if audit and frozen:
        raise UsageError("--audit compiles what is missing, so it can't be --frozen")
    if folder and record is None:
        raise UsageError("--folder adds to a recording, so it needs --record FILE")
    chosen = settings.load(dir=cache_dir, frozen=False if audit else frozen or None)
    if warm:
        from kcache.run import prefetch

        prefetch.start(chosen, warm)
    try:
        report = launch.run(
            chosen,
            program,
            Checks(record, audit, strict, report_file, allow or (), pin, folder or ()),
        )
    except launch.CannotStart as error:
        return output.failure(str(error), error.status)
    if report.recorded is not None:
        output.note(f"kcache: {units.count(report.recorded, 'kernel')} in {record}")
    if audit:
        _print_audit(output, report)
    if report.failure:
        output.error(report.failure)
        return 1
    if report.warning:
        Output().note(f"kcache: warning: {report.warning}")

    from kcache.run import supervisor

    return supervisor.exit_like_command(report.status)


def _print_audit(output: Output, report: launch.Report) -> None:
    """Print the audit's result: the misses, and which compilers were watched.

    It goes to stderr, as text or as JSON, since stdout is the program's.
    """
    from kcache.admin.misses import as_recorded
    from kcache.cli import misses

    missed, to_stderr = as_recorded(report.misses), Output(output.as_json, to_stderr=True)
    misses.print_by_cause(to_stderr, missed, with_states=False)
    listed, error = list(map(misses.fields, missed)), report.failure or None
    to_stderr.result(misses=listed, coverage=report.coverage, error=error)
    if not (report.status or output.as_json):
        passed = "" if missed or report.failure or report.warning else "no kernel was missing; "
        output.note(f"kcache: {passed}{report.coverage}")
