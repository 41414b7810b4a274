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
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    return reported(Output(as_json="--json" in own), lambda: _call(_command_first(arguments)))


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
