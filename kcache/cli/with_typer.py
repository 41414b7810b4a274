"""The commands as typer has them, for help, completion and every call that is not plain."""

from collections.abc import Mapping
from types import FunctionType
from typing import Annotated

import typer

import kcache
from kcache.cli.output import INTERRUPTED
from kcache.cli.parameters import Argument, Command, declared
from kcache.util.errors import UsageError

Commands = Mapping[str, tuple[Command, bool]]  # each with whether options may follow arguments


def app(commands: Commands) -> typer.Typer:
    made = typer.Typer(
        name="kcache",
        help="Build CUDA kernels once, and never run a stale one.",
        callback=_options,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, (command, interspersed) in commands.items():
        settings = {"allow_interspersed_args": interspersed}
        made.command(name, context_settings=settings)(_in_typers_terms(command))
    return made


def _in_typers_terms(command: Command) -> Command:
    copy = FunctionType(command.__code__, command.__globals__, argdefs=command.__defaults__)
    copy.__annotations__ = {}
    for name, (kind, option) in declared(command).items():
        declare = typer.Argument if isinstance(option, Argument) else typer.Option
        copy.__annotations__[name] = Annotated[kind, declare(*option.flags, **option.details)]
    return copy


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


def call(commands: Commands, arguments: list[str]) -> int:
    try:
        status = app(commands)(arguments or ["--help"], prog_name="kcache", standalone_mode=False)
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
