"""The environment that makes a command's processes load the drop-in and the C library.

The quickest way through `kcache run` needs only this module, so it imports next to nothing.
"""

import os
import signal
import sys
import time

from kcache.support import libraries, run_link

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def for_command(clients: str) -> dict[str, str]:
    """`clients` is that setting."""
    boot, inherited = f"{_PACKAGE}/launch/boot", os.environ.get("PYTHONPATH")
    env = run_link.without_the_library(os.environ) | {
        "PYTHONPATH": f"{boot}{os.pathsep}{inherited}" if inherited else boot,
        run_link.LAUNCHER: run_link.launcher(),
        run_link.STARTED: str(int(time.time() * 1000)),
    }
    audit = libraries.path("audit") if clients == "all" else ""
    if audit and ":" not in audit and "\n" not in audit + sys.executable:
        env["LD_AUDIT"] = ":".join(filter(None, [env.get("LD_AUDIT"), audit]))
        # The program may have set up another Python by then, so this names all that ours needs.
        paths = [
            os.path.dirname(_PACKAGE),
            *(p for p in sys.path if p[:1] == "/" and "\n" not in p),
        ]
        start = [sys.executable, "-E", "-P", f"{_PACKAGE}/service/boot.py", "kcache.desk"]
        env[run_link.DESK] = "\n".join([*start, "", "", *paths])
    return env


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
