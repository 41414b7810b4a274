"""Start one of kcache's own processes: a new Python, with none of `kcache run`'s hooks in it."""

import os
import posix
import sys
from collections.abc import Mapping
from enum import StrEnum

from kcache.ipc import run_state
from kcache.util import processes

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
SCRIPT = f"{_PACKAGE}/background.py"
_SIGTERM, _SIGCHLD = 15, 17  # reset in the child, since the program may be ignoring them


class Role(StrEnum):
    """Which of the background processes to start."""

    SERVICE = "service"
    HOST = "host"
    PROXY = "proxy"


def start(
    role: Role,
    argument: str,
    address: str = "",
    channel: int | None = None,
    environment: Mapping[str, str] | None = None,
) -> int:
    """Start background.py in a role, with `environment` added to ours, and return its process id.

    `argument` goes to the role's `main`. Given an `address`, the process binds that socket, leaves
    a forked child to serve it, and exits at once. Otherwise it serves the descriptor `channel`.
    """
    python = processes.find_python()
    paths = filter(os.path.isabs, map(str, sys.path))
    # -S skips the environment's start-up hooks, which take time and are the program's business.
    command = [python, "-S", "-P", "-X", f"utf8={sys.flags.utf8_mode}", SCRIPT]
    inherited = run_state.without_hook(os.environ)  # a worker must reach the real compiler
    inherited.pop("PYTHONPATH", None)
    silenced = (0, 1) if os.environ.get("KCACHE_LOG") == "debug" else (0, 1, 2)
    actions: list[tuple[object, ...]] = [
        (os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in silenced
    ]
    if channel is not None:
        actions[0] = (os.POSIX_SPAWN_DUP2, channel, 0)
    # From `posix`, because gevent replaces the function in `os` with one that tracks the child.
    return posix.posix_spawn(
        python,
        [*command, role, address, argument, *paths],
        inherited | dict(environment or {}),
        file_actions=actions,
        setpgroup=0,  # so that it outlives Ctrl-C, to clean up
        setsigmask=(),
        setsigdef=(_SIGTERM, _SIGCHLD),
    )
