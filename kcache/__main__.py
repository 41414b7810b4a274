"""The `kcache` command."""

import atexit
import gc
import sys
from contextlib import suppress

from kcache import settings
from kcache.run import command, environment
from kcache.run.checks import Checks
from kcache.util.errors import KcacheError


def main() -> None:
    arguments = sys.argv[1:]
    environment.hold_signals(for_a_command="run" in arguments)
    if arguments[:2] == ["run", "--"] and any(arguments[2:3]):
        # A plain `kcache run -- COMMAND` skips typer, so that the program starts sooner. If this
        # call returns or fails, the full command line below repeats it and reports any error.
        with suppress(KcacheError, OSError, ValueError):
            command.exec_unless_supervised(settings.load(), arguments[2:], Checks())
    # Collect garbage seldom, and not at exit. Python's defaults cost a short command a third of its
    # time, spent on the objects that imports create.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from kcache.cli import app

    sys.exit(app.main(arguments))


if __name__ == "__main__":
    main()
