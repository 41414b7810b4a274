"""The commands put together."""

from typing import Annotated

import typer

import kcache
from kcache.cli import (
    build,
    doctor,
    export,
    import_,
    inspect,
    list_,
    prune,
    push,
    run,
    stats,
    verify,
    warm,
)  # fmt: skip
from kcache.cli.output import INTERRUPTED, Output, reported
from kcache.support.errors import UsageError

app = typer.Typer(
    name="kcache",
    help="Build CUDA kernels once, and never run a stale one.",
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    build,
    warm,
    list_,
    inspect,
    prune,
    verify,
    stats,
    doctor,
    run,
    export,
    import_,
    push,
):
    app.command(
        command.__name__.rpartition(".")[2].rstrip("_"),
        context_settings={"allow_interspersed_args": command is not run},
    )(command.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kcache {kcache.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str]) -> int:
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    return reported(Output(as_json="--json" in own), lambda: _call(arguments))


def _call(arguments: list[str]) -> int:
    try:
        status = app(
            _command_first(arguments) or ["--help"], prog_name="kcache", standalone_mode=False
        )
    except typer.Abort:
        raise KeyboardInterrupt from None
    except Exception as error:
        if not hasattr(error, "format_message"):  # click's errors, wherever typer keeps them
            raise
        path = getattr(getattr(error, "ctx", None), "command_path", "kcache")
        raise UsageError(f"{error.format_message()}\nSee `{path} --help`.") from None
    if status == INTERRUPTED:  # which is what typer makes of Ctrl-C
        raise KeyboardInterrupt
    return int(status or 0)


def _command_first(arguments: list[str]) -> list[str]:
    """The options that every command takes may also come before it."""
    start = 0
    while start < len(arguments) and arguments[start].startswith(
        ("--cache-dir", "--json", "--quiet", "-q")
    ):
        start += 2 if arguments[start] == "--cache-dir" else 1
    return arguments[start : start + 1] + arguments[:start] + arguments[start + 1 :]
