"""Run a command under kcache: exec it, or stay as its parent to report on it or to act as PID 1."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from kcache.ipc import run_state
from kcache.run import environment
from kcache.run.checks import Checks, before_the_start
from kcache.settings import Settings
from kcache.util import filesystem
from kcache.util.errors import KcacheError, UsageError

if TYPE_CHECKING:
    from kcache.inputs.recording.schema import Record
    from kcache.run.folders import Folders
    from kcache.run.run_log import RunLog

T = TypeVar("T")

# Turns off PyTorch's and OpenMM's caches, which would hide a compile from a recording or an audit.
_NO_OTHER_CACHES = {"USE_PYTORCH_KERNEL_CACHE": "0", "OPENMM_CACHE_DIR": os.devnull}


class CannotStart(KcacheError):
    """The command was not found, or can't be run. `status` is the exit status a shell gives."""

    def __init__(self, command: list[str], cause: OSError) -> None:
        import shlex

        program, remedy = command[0], ""
        if program.endswith(".py") and os.path.isfile(program):
            remedy = shlex.join(["python", *command])
        elif "/" not in program and os.path.isfile(program):
            remedy = shlex.join([f"./{program}", *command[1:]])
        remedy = remedy and f"; try `kcache run -- {remedy}`"
        super().__init__(f"can't run {program}: {cause.strerror}{remedy}")
        self.status = 127 if isinstance(cause, FileNotFoundError) else 126


class Report(NamedTuple):
    """How a command ended."""

    status: int  # negative if a signal ended it
    recorded: int | None  # how many kernels the recording now holds; None without --record
    misses: Sequence["Record"] = ()  # the journal's records of this run's misses; only with --audit
    failure: str = ""  # why the run fails, although the command succeeded
    warning: str = ""
    coverage: str = ""  # what an audit has watched, and what it has not


def run(settings: Settings, command: list[str], checks: Checks) -> Report:
    """Run the command as a child, and report how it ended.

    If the command needs no supervision, exec it instead, and never return.
    """
    if not command[0]:
        raise UsageError("the command is empty")
    if environment.STARTED:  # the launcher has made the checks
        return _supervised(settings, command, checks, None)
    before_the_start(settings, checks)
    if checks.report is not None:
        _check_report_path(checks.report, checks.record)
    with ExitStack() as stack:
        folders = None
        if checks.pin is not None or checks.folders:
            from kcache.run.folders import Folders

            folders = Folders(settings, checks, stack)
        if not (folders or checks.needs_supervision(settings)) and environment.may_exec():
            _starting(environment.exec_command, command, _environment(settings))
        return _supervised(settings, command, checks, folders)


def _supervised(
    settings: Settings, command: list[str], checks: Checks, folders: "Folders | None"
) -> Report:
    env, record = _environment(settings) | (folders.variables() if folders else {}), checks.record

    import threading

    from kcache.run import supervisor, watched
    from kcache.run.run_log import RunLog

    if record is not None:
        from kcache.inputs.recording.update import Update

        if "\n" in (record := os.path.abspath(record)):
            raise UsageError(f"{record!r} has a line break in its name")
        update = Update(record)
        env[run_state.RECORDING] = "\n".join([*run_state.paths_in(run_state.RECORDING), record])
    if checks.audit:
        env |= {run_state.AUDIT: os.urandom(8).hex(), "KCACHE_FROZEN": "0"}
    if run_state.PROXY in env and (record is not None or checks.audit):
        env |= _NO_OTHER_CACHES
    watches = run_state.PROXY in env and checks.needs_every_process(settings)
    words = [env.get(run_state.WATCH, ""), *(watched.FRAMEWORK_LIBRARIES if watches else ())]
    if checks.audit or checks.report is not None:
        from kcache.folders import libraries

        words += [*watched.COMPILERS, watched.CLANG if run_state.COMMANDS in env else ""]
        env[run_state.IMPORTS] += f" {libraries.watched_imports()}"
    if any(words):
        env[run_state.WATCH] = ":".join(filter(None, words))
    log, watcher = RunLog(), None
    if watches:
        from kcache.run.unheard import Watcher

        watcher = Watcher()

    def on_start() -> None:
        try:
            log.listen()
            if watcher:
                watcher.start()
        except RuntimeError:  # at a process limit, there is no thread for them
            log.give_up_hearing()
        with suppress(RuntimeError):
            threading.Thread(target=_import_the_verdict).start()

    start = partial(supervisor.supervise, on_start=on_start)
    status = _starting(start, command, env | {run_state.FLAGS: log.address})
    log.close(watcher.events if watcher else ())
    failures: list[str] = []
    warnings: list[str] = []
    if folders:
        with _as_a_process_of_the_run(env, log):
            failures, warnings = folders.finish(command, log.events(), has_succeeded=not status)
    log.forward_to_parent()

    from kcache.inputs.recording.journal import Journal
    from kcache.run import verdict
    from kcache.store.files import Store

    with _as_a_process_of_the_run(env | {run_state.RECORDING: ""}, log):
        _count_uncached(settings, log)
    events = log.events()
    unreported = "" if checks.report is None else _write_report(checks.report, events, status)
    misses = Journal(Store(settings.dir)).records(env[run_state.AUDIT]) if checks.audit else []
    judged = verdict.Verdict() if status else verdict.judge(log, events, misses, checks, settings)
    if failures or warnings:  # which say more than that no process has used kcache
        fails = failures or checks.strict or not log.has(run_state.USED_KCACHE)
        said = [*failures, *warnings][0]
        judged = verdict.Verdict(said) if fails else judged._replace(warning=judged.warning or said)
    if unreported and not judged.failure:  # a warning leaves the command's own failure its status
        judged = verdict.Verdict(warning=unreported) if status else verdict.Verdict(unreported)
    coverage = verdict.coverage(events, settings) if checks.audit else ""
    recorded = (
        None if record is None else update.finish(has_succeeded=not (status or judged.failure))
    )
    return Report(status, recorded, misses, *judged, coverage)


def _import_the_verdict() -> None:
    """Import what the end of a run needs. On the main thread, that would hold signals up."""
    with suppress(Exception):  # which the main thread will meet again
        import_module("kcache.run.verdict")


@contextmanager
def _as_a_process_of_the_run(env: dict[str, str], log: "RunLog") -> Iterator[None]:
    """In the block, report to this run's log, journal and recordings, as its command did."""
    ours = {name: env.get(name, "") for name in (run_state.AUDIT, run_state.RECORDING)}
    before = dict(os.environ)
    os.environ.update(ours | {run_state.FLAGS: log.address})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _count_uncached(settings: Settings, log: "RunLog") -> None:
    """Report the compiles that only the C library has seen, as a client reports a bypass."""
    from kcache.run import uncached

    if found := list(uncached.compiles(log.events())):
        from kcache.clients.components import Components

        reporter = Components(settings._replace(frozen=False)).reporter
        reporter.client_started()
        for name, client, bypass in found:
            reporter.bypassed(client, bypass)
            reporter.compiled_by_client(client, name, bypass)


def _check_report_path(path: str, recording: str | None) -> None:
    """Raise UsageError now, and not after a long run, if the report could not be written."""
    real = os.path.realpath(path)
    target = path if _is_a_stream(path) else os.path.dirname(real)
    if os.path.isdir(real) or not os.access(target, os.W_OK):
        raise UsageError(f"can't write the report {path}")
    if recording is not None and real == os.path.realpath(recording):
        raise UsageError("--report would overwrite the recording")


def _is_a_stream(path: str) -> bool:
    return path.startswith("/dev/std") or (os.path.exists(path) and not os.path.isfile(path))


def _write_report(path: str, events: Sequence[run_state.Event], status: int) -> str:
    """Write the report of `--report`. Return "", or else an error message."""
    import json

    from kcache.run import summary

    try:
        with open(path, "ab") if _is_a_stream(path) else filesystem.replacing(path) as file:
            file.write(json.dumps(summary.report(events) | {"status": status}).encode() + b"\n")
    except OSError as error:
        return f"can't write the report {path}: {error.strerror}"
    return ""


def _environment(settings: Settings) -> dict[str, str]:
    """Return the command's environment. Paths are absolute, since it may change directory."""
    return environment.for_command(settings.enabled_clients) | settings.as_variables()


def _starting(
    start: Callable[[list[str], dict[str, str]], T], command: list[str], env: dict[str, str]
) -> T:
    """Call `start(command, env)`, and raise CannotStart in place of an OSError."""
    try:
        return start(command, env)
    except OSError as error:
        raise CannotStart(command, error) from None
