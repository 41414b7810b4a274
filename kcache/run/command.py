"""Run a command under kcache: exec it, or stay as its parent to report on it or to act as PID 1."""

import os
import shlex
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from kcache.ipc import run_state
from kcache.run import environment
from kcache.settings import Settings
from kcache.util import units
from kcache.util.errors import KcacheError, UsageError

if TYPE_CHECKING:
    from kcache.inputs.recording.journal import Journal
    from kcache.inputs.recording.schema import Record

T = TypeVar("T")

# Turns off PyTorch's and OpenMM's caches, which would hide a compile from a recording or an audit.
_NO_OTHER_CACHES = {"USE_PYTORCH_KERNEL_CACHE": "0", "OPENMM_CACHE_DIR": os.devnull}


class CannotStart(KcacheError):
    """The command was not found, or can't be run. `status` is the exit status a shell gives."""

    def __init__(self, program: str, cause: OSError) -> None:
        super().__init__(f"can't run {program}: {cause.strerror}")
        self.status = 127 if isinstance(cause, FileNotFoundError) else 126


class Checks(NamedTuple):
    """The flags --record, --audit and --strict. The other check, --frozen, is a setting."""

    record: str | None = None
    audit: bool = False
    strict: bool = False


class Report(NamedTuple):
    """How a command ended."""

    status: int  # negative if a signal ended it
    recorded: int | None  # how many kernels the recording now holds; None without --record
    misses: Sequence["Record"] = ()  # the journal's records of this run's misses; only with --audit
    failure: str = ""  # why the run fails, although the command succeeded
    warning: str = ""


def exec_unless_supervised(settings: Settings, command: list[str], checks: Checks) -> None:
    """Exec the command, or raise CannotStart.

    Return without starting it if this process has to stay as its parent: when the run is recorded,
    audited or frozen, or this is PID 1.
    """
    if not command[0]:
        raise UsageError("the command is empty")
    if not _is_checked(settings, checks) and environment.may_exec():
        _starting(environment.exec_command, command, _environment(settings))


def _is_checked(settings: Settings, checks: Checks) -> bool:
    """Return whether the run is recorded, audited or frozen, and so needs a report."""
    return checks.record is not None or checks.audit or settings.frozen


def run(settings: Settings, command: list[str], checks: Checks) -> Report:
    """Run the command as a child, and report how it ended.

    If the command needs no supervision, exec it instead, and never return.
    """
    exec_unless_supervised(settings, command, checks)
    env, record = _environment(settings), checks.record

    from kcache.run import supervisor

    if record is not None:
        _compact(record := os.path.abspath(record))
        env[run_state.RECORDING] = record
    if checks.audit:
        env |= {run_state.AUDIT: os.urandom(8).hex(), "KCACHE_FROZEN": "0"}
    if run_state.PROXY in env and (record is not None or checks.audit):
        env |= _NO_OTHER_CACHES
    flags = run_state.RunFlags()
    status = _starting(supervisor.supervise, command, env | {run_state.FLAGS: flags.address})
    flags.forward_to_parent()
    misses = _journal(settings).records(env[run_state.AUDIT]) if checks.audit else []
    report = Report(status, None if record is None else _compact(record), misses)
    if status or not _is_checked(settings, checks):
        return report
    return _judge(report, flags, checks, settings)


def _judge(report: Report, flags: run_state.RunFlags, checks: Checks, settings: Settings) -> Report:
    """Return a successful command's report, with the first failure or warning that applies.

    `flags` were set by the command's processes, for events such as a miss or a lost record. With
    --strict, a warning becomes a failure.
    """
    store = f"--cache-dir {shlex.quote(settings.dir)}"
    failure = warning = ""
    if checks.audit and (report.misses or flags.has(run_state.MISSED)):
        failure = _audit_failure(report, settings, store)
    elif flags.has(run_state.LOST_A_RECORD):
        failure = "some kernels could not be written to the recording"
    elif flags.has(run_state.LOST_A_CALL):
        warning = (
            "a compile may have gone by that was not seen, since a process could not be hooked or"
            " could not reach the proxy; `kcache doctor` in its environment may say why"
        )
        failure = warning if checks.audit else ""
    elif not flags.has(run_state.USED_KCACHE):
        failure = (
            "no process used CuPy or NVRTC through kcache, so nothing was"
            f" {'recorded' if checks.record else 'checked'}."
            " For CuPy, its Python needs kcache installed, PYTHONPATH passed on, and no -I, -E or"
            ' -S. Other programs need LD_PRELOAD and KCACHE_RUN_* passed on, and clients = "all".'
        )
    elif flags.has(run_state.MISSED_WHILE_FROZEN):
        warning = (
            "a kernel missed while frozen, and the program carried on;"
            f" see `kcache inspect --misses {store}`"
        )
    elif flags.has(run_state.LEFT_OUT_A_RECORD) and checks.strict:  # the program has warned of it
        failure = "some kernels are not in the recording"
    elif checks.audit and settings.clients == "all" and not environment.can_preload():
        warning = "only Python programs were watched; `kcache doctor` says why"
    if checks.strict:
        return report._replace(failure=failure or warning)
    return report._replace(failure=failure, warning="" if failure else warning)


def _audit_failure(report: Report, settings: Settings, store: str) -> str:
    if not report.misses:
        return f"kernels were missing, but are not in the journal of {settings.dir}"
    failure = f"{units.count(len(report.misses), 'kernel')} missed, and had to be compiled."
    if not any("source" in record for record in report.misses):
        return failure
    paths = " ".join(map(shlex.quote, _journal(settings).paths()))
    return f"{failure} To build the journal in this store or another: `kcache warm {paths} {store}`"


def _journal(settings: Settings) -> "Journal":
    from kcache.inputs.recording.journal import Journal
    from kcache.store.files import Store

    return Journal(Store(settings.dir))


def _environment(settings: Settings) -> dict[str, str]:
    """Return the command's environment. Paths are absolute, since it may change directory."""
    env = environment.for_command(settings.clients) | {"KCACHE_DIR": settings.dir}
    if settings.layers:
        env["KCACHE_LAYERS"] = os.pathsep.join(settings.layers)
    if settings.frozen:
        env["KCACHE_FROZEN"] = "1"
    return env


def _compact(path: str) -> int:
    from kcache.inputs.recording import jsonl

    return jsonl.compact(path)


def _starting(
    start: Callable[[list[str], dict[str, str]], T], command: list[str], env: dict[str, str]
) -> T:
    """Call `start(command, env)`, and raise CannotStart in place of an OSError."""
    try:
        return start(command, env)
    except OSError as error:
        raise CannotStart(command[0], error) from None
