"""The `kcache` command."""

import sys
from contextlib import suppress

from kcache.run import environment  # noqa: F401 - it takes the launcher's variable away


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:2] == ["run", "--"] and arguments[2:]:
        _try_to_exec(arguments[2:])
    from kcache.cli.app import main

    sys.exit(main(arguments))


def _try_to_exec(program: list[str]) -> None:
    """The commonest call of all skips the parser, and returns if it has anything to report."""
    from kcache import settings
    from kcache.run import command
    from kcache.util.errors import KcacheError

    with suppress(KcacheError, OSError, ValueError):  # the long way gives the failure its message
        command.exec_unless_supervised(settings.load(), program, command.Checks())


if __name__ == "__main__":
    main()
