"""The `kcache` command."""

import atexit
import gc
import os
import sys


def main() -> None:
    # Collect garbage seldom, and not at exit. Python's defaults cost a short command a third of its
    # time, spent on the objects that imports create.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from kcache.run import environment

    arguments = sys.argv[1:]
    environment.hold_signals(for_a_command="run" in arguments)
    if arguments[:1] == ["run"]:
        from kcache.cli import output, running

        if run := running.parsed(arguments[1:]):
            # Python's teardown would add 6 ms to the command. Later exit handlers run before this.
            status: list[int] = []
            atexit.register(lambda: status and os._exit(*status))
            status.append(output.reported(output.Output(), run))
            sys.exit(*status)
    from kcache.cli import app

    sys.exit(app.main(arguments))


if __name__ == "__main__":
    main()
