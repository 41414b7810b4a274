import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from kcache import settings, units
from kcache.cli import shared
from kcache.cli.output import Output
from kcache.compiler import scratch
from kcache.errors import KcacheError, UsageError
from kcache.runtime import hook, launch


def command(
    program: Annotated[list[str], typer.Argument(metavar="COMMAND", hidden=True)],
    record: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Add each kernel that it asks for to this recording."),
    ] = None,
    frozen: Annotated[bool, typer.Option("--frozen", help="Make any compile an error.")] = False,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Run a CuPy program, with its compiles going through kcache.

    For example: kcache run --frozen -- python app.py
    """
    output = Output(as_json, quiet)
    chosen = settings.load(dir=cache_dir, frozen=frozen or None)
    environment = launch.environment(chosen)
    if not program[0]:
        raise UsageError("the command is empty")
    if record is None and not chosen.frozen:
        with _starting(output, program[0]):
            hook.become(program, environment)

    from kcache.cache import recording

    if record is not None:
        record = environment[launch.RECORDING] = os.path.abspath(record)
        recording.tidy(record)
    with tempfile.TemporaryDirectory(prefix="kcache-run-", dir=scratch.parent()) as folder:
        environment[launch.MARKS] = folder
        with _starting(output, program[0]):
            status = launch.supervise(program, environment)
        marks = os.listdir(folder)
    if record is not None:
        output.note(
            f"kcache: {units.count(recording.tidy(record), 'kernel')} in {os.path.relpath(record)}"
        )
    if status == 0 and launch.HOOKED not in marks:
        done = "recorded" if record else "checked"
        raise KcacheError(
            f"no process used CuPy through kcache, so nothing was {done}."
            " Its Python needs kcache installed, PYTHONPATH passed on, and no -I, -E or -S."
        )
    if status == 0 and launch.MISSED in marks:
        Output().note("kcache: warning: a kernel missed while frozen, and the program carried on")
    launch.exit_like(status)


@contextmanager
def _starting(output: Output, program: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        status = 127 if isinstance(error, FileNotFoundError) else 126  # as a shell has it
        raise typer.Exit(output.failure(f"can't run {program}: {error.strerror}", status)) from None
