"""Become a command, so that each Python under it installs the drop-in. Imports next to nothing."""

import os
import signal

IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def environment() -> dict[str, str]:
    boot = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
    inherited = os.environ.get("PYTHONPATH")
    return os.environ | {"PYTHONPATH": f"{boot}{os.pathsep}{inherited}" if inherited else boot}


def become(command: list[str], env: dict[str, str]) -> None:
    """Returns only by raising."""
    handlers = [signal.signal(number, signal.SIG_DFL) for number in IGNORED_BY_PYTHON]
    try:
        os.execvpe(command[0], command, env)
    finally:
        for number, handler in zip(IGNORED_BY_PYTHON, handlers, strict=True):
            signal.signal(number, handler)
