"""The work of `kcache run`, apart from typer, whose import would delay the program by 0.2 s."""

import getopt
from collections.abc import Callable, Sequence
from functools import partial

from kcache import settings
from kcache.cli.output import Output
from kcache.run import command as launch
from kcache.run import environment
from kcache.run.checks import Checks
from kcache.util import units
from kcache.util.errors import UsageError

_SWITCHES = ("frozen", "audit", "strict")
_METAVARS = {
    "record": "PATH",
    "report": "PATH",
    "cache-dir": "PATH",
    "warm": "PATH",
    "allow": "PATTERN",
    "folder": "NAME",
    "pin": "NAME",
}


def parsed(words: list[str]) -> Callable[[], int] | None:
    """Return the run that the words after `run` ask for, or None to leave them to typer."""
    try:
        pairs, program = getopt.getopt(words, "", [*_SWITCHES, *(f"{x}=" for x in _METAVARS)])
    except getopt.GetoptError:
        return None
    spelled = {word.partition("=")[0] for word in words[: len(words) - len(program)]}
    if not program or any(flag not in spelled for flag, _ in pairs):  # getopt takes abbreviations
        return None
    last = {flag.removeprefix("--"): value for flag, value in pairs}

    def every(name: str) -> list[str]:
        return [value for flag, value in pairs if flag == f"--{name}"]

    frozen, audit, strict = (name in last for name in _SWITCHES)
    record, report, cache_dir, pin = map(last.get, ("record", "report", "cache-dir", "pin"))
    checks = Checks(record, audit, strict, report, every("allow"), pin, every("folder"))
    return partial(run, Output(), program, checks, frozen, every("warm"), cache_dir)


def run(
    output: Output,
    program: list[str],
    checks: Checks,
    frozen: bool,
    warm: Sequence[str],
    cache_dir: str | None,
) -> int:
    record, audit = checks.record, checks.audit
    values = (
        [record],
        [checks.report],
        [cache_dir],
        warm,
        checks.allow,
        checks.folders,
        [checks.pin],
    )
    for (name, metavar), given in zip(_METAVARS.items(), values, strict=True):
        if taken := next((x for x in given if x and x.startswith("--")), None):
            example = f"kcache run --{name} {metavar} -- COMMAND"
            raise UsageError(f"--{name} needs a value before {taken}, as in `{example}`")
    if audit and frozen:
        raise UsageError("--audit compiles what is missing, so it can't be --frozen")
    if checks.folders and record is None:
        raise UsageError("--folder adds to a recording, so it needs --record FILE")
    # The launcher has found no config file, so any that is there now is the command's own work.
    chosen = settings.load(
        skips_file=bool(environment.STARTED),
        dir=cache_dir,
        frozen=False if audit else frozen or None,
    )
    if warm:
        from kcache.run import prefetch

        prefetch.start(chosen, warm)
    try:
        report = launch.run(chosen, program, checks)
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
