"""Parse a command line with typer, run the command, and return its exit status."""

from importlib import import_module
from itertools import takewhile
from typing import Annotated

import typer

import kcache
from kcache.cli import shared
from kcache.cli.output import INTERRUPTED, Output, reported
from kcache.util.errors import UsageError

# In the order that --help lists them. Each has a module here with a function named `command`.
COMMANDS = (
    "build", "warm", "list", "inspect", "prune", "verify", "stats", "doctor", "run",
    "enable", "disable", "export", "import", "push", "pull", "diff",
)  # fmt: skip


def main(arguments: list[str]) -> int:
    # A command line that can't be parsed should still get its error as JSON, if it asks for that.
    errors = Output(as_json="--json" in takewhile(lambda word: word != "--", arguments))
    return reported(errors, lambda: _call(arguments, errors))


def _call(arguments: list[str], errors: Output) -> int:
    # Importing and registering commands is slow, so load only the one that is named, if any.
    app = _app(tuple(name for name in COMMANDS if name in arguments[:1]) or COMMANDS)
    try:
        status = app(arguments or ["--help"], prog_name="kcache", standalone_mode=False, obj=errors)
    except typer.Abort:
        raise KeyboardInterrupt from None
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer does not export the class of usage errors
            raise
        path = getattr(getattr(error, "ctx", None), "command_path", "kcache")
        raise UsageError(f"{error.format_message()}\nSee `{path} --help`.") from None
    if status == INTERRUPTED:  # typer turns Ctrl-C into this status
        raise KeyboardInterrupt
    return int(status or 0)


def _app(names: tuple[str, ...]) -> typer.Typer:
    app = typer.Typer(
        name="kcache",
        help="Build CUDA kernels once, and never run a stale one.",
        callback=_before_the_command,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in names:
        module = f"{name}_" if name in ("list", "import") else name
        # The options of `run` end where its program starts.
        register = app.command(name, context_settings={"allow_interspersed_args": name != "run"})
        register(import_module(f"kcache.cli.{module}").command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kcache {kcache.__version__}")
        raise typer.Exit


def _before_the_command(
    ctx: typer.Context,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Accept --cache-dir, --json and --quiet before a command's name, as defaults for it."""
    given = {"cache_dir": cache_dir, "as_json": as_json, "quiet": quiet}
    ctx.default_map = {str(ctx.invoked_subcommand): given}
