"""The `kcache` command."""

import sys


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:2] == ["run", "--"] and arguments[2:]:
        _become_if_plain(arguments[2:])
    from kcache.cli.app import main

    sys.exit(main(arguments))


def _become_if_plain(command: list[str]) -> None:
    """Start a program without the 60 ms of typer. The full command deals with any trouble."""
    from contextlib import suppress

    from kcache import errors, settings
    from kcache.runtime import launch

    with suppress(errors.KcacheError, OSError, ValueError):
        if not (chosen := settings.load()).frozen:
            launch.become(command, launch.environment(chosen))


if __name__ == "__main__":
    main()
