"""The commands put together."""

from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

import kcache
from kcache.cli.output import INTERRUPTED, Output, reported
from kcache.support.errors import UsageError

# The module of each command, in the order of the help.
_MODULES = {
    module.rstrip("_"): module
    for module in (
        "build", "warm", "list_", "inspect", "prune", "verify", "stats", "doctor", "run",
        "export", "import_", "push",
    )
}  # fmt: skip


def app(commands: Sequence[str] = tuple(_MODULES)) -> typer.Typer:
    made = typer.Typer(
        name="kcache",
        help="Build CUDA kernels once, and never run a stale one.",
        callback=_options,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in commands:
        command = import_module(f"kcache.cli.{_MODULES[name]}").command
        made.command(name, context_settings={"allow_interspersed_args": name != "run"})(command)
    return made


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kcache {kcache.__version__}")
        raise typer.Exit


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
    arguments = _command_first(arguments) or ["--help"]
    # Typer takes time for each command that it is given, so it gets only the one that is called.
    program = app(arguments[:1]) if arguments[0] in _MODULES else app()
    try:
        status = program(arguments, prog_name="kcache", standalone_mode=False)
    except typer.Abort:
        raise KeyboardInterrupt from None
    except Exception as error:
        if not hasattr(error, "format_message"):  # click's errors have no fixed home in typer
            raise
        path = getattr(getattr(error, "ctx", None), "command_path", "kcache")
        raise UsageError(f"{error.format_message()}\nSee `{path} --help`.") from None
    if status == INTERRUPTED:  # typer turns Ctrl-C into this status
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
