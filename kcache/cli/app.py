"""From a command line to a command's exit status."""

from importlib import import_module

from kcache.cli import parameters
from kcache.cli.output import Output, reported
from kcache.cli.parameters import Command

# In the order of the help.
COMMANDS = (
    "build", "warm", "list", "inspect", "prune", "verify", "stats", "doctor", "run",
    "export", "import", "push",
)  # fmt: skip


def load(name: str) -> tuple[Command, bool]:
    """A command, and whether its options may follow its arguments."""
    module = f"{name}_" if name in ("list", "import") else name
    return import_module(f"kcache.cli.{module}").command, name != "run"


def main(arguments: list[str]) -> int:
    arguments = _command_first(arguments)
    return reported(Output(as_json="--json" in _own(arguments)), lambda: _call(arguments))


def _own(arguments: list[str]) -> list[str]:
    """Return kcache's own arguments. Those of `run` end where its command starts."""
    for number, word in enumerate(arguments):
        is_value = arguments[number - 1] in ("--record", "--warm", "--cache-dir")
        is_command = arguments[0] == "run" and number and not word.startswith("-") and not is_value
        if word == "--" or is_command:
            return arguments[:number]
    return arguments


def _call(arguments: list[str]) -> int:
    names = [name for name in COMMANDS if name in arguments[:1]]
    for command, interspersed in map(load, names):
        if (given := parameters.read_plain(command, arguments[1:], interspersed)) is not None:
            return command(**given) or 0

    from kcache.cli import with_typer

    # Typer takes time for each command that it is given, so it gets only the one that is called.
    return with_typer.call({name: load(name) for name in names or COMMANDS}, arguments)


def _command_first(arguments: list[str]) -> list[str]:
    """The options that every command takes may also come before it."""
    start = 0
    while start < len(arguments) and arguments[start].startswith(
        ("--cache-dir", "--json", "--quiet", "-q")
    ):
        start += 2 if arguments[start] == "--cache-dir" else 1
    return arguments[start : start + 1] + arguments[:start] + arguments[start + 1 :]
