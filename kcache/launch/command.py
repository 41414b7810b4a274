"""Run a command under kcache: become it, or stay as its parent if there is something to report."""

import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from kcache.inputs.settings import Settings
from kcache.launch import environment
from kcache.support import run_link
from kcache.support.errors import KcacheError, UsageError

T = TypeVar("T")


class CannotStart(KcacheError):
    """The command was not found, or can't be run. `status` is the one that a shell gives then."""

    def __init__(self, program: str, cause: OSError) -> None:
        super().__init__(f"can't run {program}: {cause.strerror}")
        self.status = 127 if isinstance(cause, FileNotFoundError) else 126


class Report(NamedTuple):
    """How a command ended."""

    status: int  # negative if a signal ended it
    recorded: int | None  # how many kernels the recording now holds
    failure: str = ""  # why the run proves nothing, although the command succeeded
    warning: str = ""


def run(settings: Settings, command: list[str], record: str | None) -> Report:
    """Does not return if there is nothing to report: this process has become the command."""
    if not command[0]:
        raise UsageError("the command is empty")
    env = environment.for_command() | _variables(settings)
    is_checked = record is not None or settings.frozen
    if not is_checked and environment.may_become_command():
        _starting(environment.become, command, env)

    from kcache.launch import supervisor

    if record is not None:
        _tidy(record := os.path.abspath(record))
        env[run_link.RECORDING] = record
    marks = run_link.Marks()
    status = _starting(supervisor.supervise, command, env | {run_link.MARKS: marks.address})
    report = Report(status, None if record is None else _tidy(record))
    if status or not is_checked:
        return report
    if not marks.has(run_link.USED_KCACHE):
        return report._replace(
            failure="no process used CuPy through kcache, so nothing was"
            f" {'recorded' if record else 'checked'}."
            " Its Python needs kcache installed, PYTHONPATH passed on, and no -I, -E or -S."
        )
    if marks.has(run_link.LOST_A_RECORD):
        return report._replace(failure="some kernels could not be written to the recording")
    if marks.has(run_link.MISSED_WHILE_FROZEN):
        return report._replace(warning="a kernel missed while frozen, and the program carried on")
    return report


def _variables(settings: Settings) -> dict[str, str]:
    """With absolute paths, since the command may change its working directory."""
    variables = {
        "KCACHE_DIR": settings.dir,
        "KCACHE_LAYERS": os.pathsep.join(settings.layers),
        "KCACHE_FROZEN": "1" if settings.frozen else "",
    }
    return {name: value for name, value in variables.items() if value}


def _tidy(path: str) -> int:
    from kcache.inputs import recording

    return recording.tidy(path)


def _starting(
    start: Callable[[list[str], dict[str, str]], T], command: list[str], env: dict[str, str]
) -> T:
    try:
        return start(command, env)
    except OSError as error:
        raise CannotStart(command[0], error) from None
