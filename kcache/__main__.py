"""The `kcache` command.

Typer takes as long to start as CuPy does to import, so a plain call of `run` goes around it.
"""

import os
import sys

_SWITCHES = {"--frozen": "--frozen", "--quiet": "--quiet", "-q": "--quiet"}
_WITH_VALUE = ("--record", "--cache-dir")


def main() -> None:
    options, program = plain_run(sys.argv[1:])
    if not program:
        from kcache.cli.app import main

        sys.exit(main(sys.argv[1:]))
    from kcache.launch import environment

    if not options and _has_default_settings() and environment.may_become_command():
        try:  # noqa: SIM105
            environment.become(program, environment.for_command())
        except (OSError, ValueError):
            pass  # it is tried again below, where the failure gets its message
    from kcache.cli.output import Output, reported
    from kcache.cli.run_and_report import run

    output = Output(quiet="--quiet" in options)
    record, cache_dir = options.get("--record"), options.get("--cache-dir")
    frozen = "--frozen" in options
    sys.exit(reported(output, lambda: run(output, program, record, frozen, cache_dir)))


def plain_run(arguments: list[str]) -> tuple[dict[str, str], list[str]]:
    """The options and the program of a simple call of `run`. Any other call gives no program."""
    options = {}
    words = arguments[1:] if arguments[:1] == ["run"] else []
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        name, equals, value = word.partition("=")
        if word in _SWITCHES:
            options[_SWITCHES[word]] = ""
        elif name in _WITH_VALUE and (equals or words):
            options[name] = value if equals else words.pop(0)
        else:
            return {}, []
    return options, words


def _has_default_settings() -> bool:
    """Whether `run` can skip loading the settings. An absolute KCACHE_DIR needs no checking."""
    given = {name for name, value in os.environ.items() if name.startswith("KCACHE_") and value}
    if os.path.isabs(os.environ.get("KCACHE_DIR", "")):
        given.remove("KCACHE_DIR")
    homes = (os.environ.get("XDG_CONFIG_HOME", ""), os.path.expanduser("~/.config"))
    return not given and not any(os.path.exists(f"{home}/kcache") for home in homes)


if __name__ == "__main__":
    main()
