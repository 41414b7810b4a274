"""Undo what Python changes as it starts, so that a command inherits what its caller meant it to."""

import os
import signal
from contextlib import suppress

# native/launcher sets it. Under `python -m kcache`, neither signal is taken to have been ignored.
_IGNORED_AT_START = os.environ.pop("_KCACHE_IGNORED_SIGNALS", "").split()


def signal_handlers() -> dict[int, signal.Handlers]:
    """Return how the caller had set the signals that Python ignores."""
    return {
        number: signal.SIG_IGN if number.name in _IGNORED_AT_START else signal.SIG_DFL
        for number in (signal.SIGPIPE, signal.SIGXFSZ)
    }


def variables() -> dict[str, str]:
    """Return the environment without the LC_CTYPE that Python sets where the locale is C."""
    present = dict(os.environ)
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        at_start = os.fsdecode(file.read()).split("\0")
        present.pop("LC_CTYPE", None)
        for name, _, value in (each.partition("=") for each in at_start):
            if name == "LC_CTYPE":
                present[name] = value
    return present
