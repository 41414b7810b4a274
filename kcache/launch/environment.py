"""The environment that makes each Python under a command install the drop-in.

The quickest way through `kcache run` needs only this module, so it imports next to nothing.
"""

import os
import signal
import time

from kcache.support import run_link

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def for_command() -> dict[str, str]:
    boot = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
    inherited = os.environ.get("PYTHONPATH")
    return os.environ | {
        "PYTHONPATH": f"{boot}{os.pathsep}{inherited}" if inherited else boot,
        run_link.LAUNCHER: run_link.launcher(),
        run_link.STARTED: str(int(time.time() * 1000)),
    }


def may_become_command() -> bool:
    """A container's first process adopts all orphans, so the service would become its child."""
    return os.getpid() != 1


def become(command: list[str], env: dict[str, str]) -> None:
    """Returns only by raising."""
    handlers = [signal.signal(number, signal.SIG_DFL) for number in _IGNORED_BY_PYTHON]
    try:
        os.execvpe(command[0], command, env)
    finally:
        for number, handler in zip(_IGNORED_BY_PYTHON, handlers, strict=True):
            signal.signal(number, handler)
