"""What `run` does. It imports no typer, so that `__main__` can call it directly."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from kcache.cli.output import Output
from kcache.launch import environment as hook
from kcache.launch import supervisor as launch
from kcache.support import settings, units
from kcache.support.errors import KcacheError, UsageError


def run(
    output: Output, program: list[str], record: str | None, frozen: bool, cache_dir: str | None
) -> NoReturn:
    chosen = settings.load(dir=cache_dir, frozen=frozen or None)
    environment = launch.environment(chosen)
    if not program[0]:
        raise UsageError("the command is empty")
    if record is None and not chosen.frozen:
        with _starting(output, program[0]):
            hook.become(program, environment)

    import tempfile

    from kcache.service import scratch

    if record is not None:
        record = environment[launch.RECORDING] = os.path.abspath(record)
        _tidy(record)
    with tempfile.TemporaryDirectory(prefix="kcache-run-", dir=scratch.parent()) as folder:
        environment[launch.MARKS] = folder
        with _starting(output, program[0]):
            status = launch.supervise(program, environment)
        marks = os.listdir(folder)
    if record is not None:
        output.note(f"kcache: {units.count(_tidy(record), 'kernel')} in {os.path.relpath(record)}")
    if status == 0 and launch.HOOKED not in marks:
        done = "recorded" if record else "checked"
        raise KcacheError(
            f"no process used CuPy through kcache, so nothing was {done}."
            " Its Python needs kcache installed, PYTHONPATH passed on, and no -I, -E or -S."
        )
    if status == 0 and launch.MISSED in marks:
        Output().note("kcache: warning: a kernel missed while frozen, and the program carried on")
    launch.exit_like(status)


def _tidy(path: str) -> int:
    from kcache.inputs import recording

    return recording.tidy(path)


@contextmanager
def _starting(output: Output, program: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        status = 127 if isinstance(error, FileNotFoundError) else 126  # as a shell has it
        raise SystemExit(output.failure(f"can't run {program}: {error.strerror}", status)) from None
