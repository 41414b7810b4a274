"""The `kcache` command."""

import os
import sys


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:2] == ["run", "--"] and arguments[2:] and _has_default_settings():
        _try_to_become(arguments[2:])
    from kcache.cli.app import main

    sys.exit(main(arguments))


def _try_to_become(program: list[str]) -> None:
    """The commonest call of all is worth a way of its own, which imports next to nothing."""
    from kcache.launch import environment

    try:
        if environment.may_become_command():
            environment.become(program, environment.for_command("all"))
    except (OSError, ValueError):
        pass  # `run` tries again, and gives the failure its message


def _has_default_settings() -> bool:
    """Whether `run` can skip loading the settings. An absolute KCACHE_DIR needs no checking."""
    given = {name for name, value in os.environ.items() if name.startswith("KCACHE_") and value}
    if os.path.isabs(os.environ.get("KCACHE_DIR", "")):
        given.remove("KCACHE_DIR")
    homes = (os.environ.get("XDG_CONFIG_HOME", ""), os.path.expanduser("~/.config"))
    return not given and not any(os.path.exists(f"{home}/kcache") for home in homes)


if __name__ == "__main__":
    main()
