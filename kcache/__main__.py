"""The `kcache` command."""

import os
import sys


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:2] == ["run", "--"] and arguments[2:] and _has_no_settings():
        from kcache.runtime import hook

        # Typer and the settings would add 100 ms to the start of every program.
        try:  # noqa: SIM105
            hook.become(arguments[2:], hook.environment())
        except (OSError, ValueError):
            pass  # the full command explains
    from kcache.cli.app import main

    sys.exit(main(arguments))


def _has_no_settings() -> bool:
    """None, that is, which `run` itself would have to check or act on."""
    given = {name for name, value in os.environ.items() if name.startswith("KCACHE_") and value}
    if os.path.isabs(os.environ.get("KCACHE_DIR", "")):
        given.remove("KCACHE_DIR")
    homes = (os.environ.get("XDG_CONFIG_HOME", ""), os.path.expanduser("~/.config"))
    return not given and not any(os.path.exists(f"{home}/kcache") for home in homes)


if __name__ == "__main__":
    main()
