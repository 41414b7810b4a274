"""The environment that makes a command's processes load the drop-in and the C library.

Every `kcache run` imports this module before the program starts, so it imports very little.
native/launcher/plain_run.c sets the same variables, for a command that it starts itself.
"""

import errno
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple

from kcache.ipc import run_state
from kcache.model import client_table
from kcache.util import libraries

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# AddressSanitizer stops a program unless the path of its first library has "libasan.so" in it, so
# LD_PRELOAD reaches the C library (hook.so) through this folder. That is safe: the check guards
# against libraries that replace functions, and hook.so replaces none.
_ASAN_DETOUR = "/lib/libasan.so.detour/../"


def for_command(clients: Sequence[str]) -> dict[str, str]:
    """Return this process's environment, plus what makes a command load kcache.

    `clients` are the names of those that are turned on. "native" and "commands" need the C library.
    """
    env = run_state.without_hook(_inherited_variables())
    boot, python_path = run_state.SITE, env.get("PYTHONPATH")
    env["PYTHONPATH"] = f"{boot}{os.pathsep}{python_path}" if python_path else boot
    env[run_state.CLIENTS] = ",".join(clients)
    env[run_state.IMPORTS] = client_table.watched_imports()
    env[run_state.LAUNCHER] = run_state.launcher()
    env[run_state.STARTED] = str(int(time.time() * 1000))
    hook = libraries.path("hook") if {"native", "commands"}.intersection(clients) else ""
    if hook and "\n" not in hook + sys.executable:
        env[run_state.HOOK] = hook
        if can_preload():
            detour = _PACKAGE + hook.removeprefix(_PACKAGE).replace("/lib/", _ASAN_DETOUR)
            env["LD_PRELOAD"] = ":".join(filter(None, [env.get("LD_PRELOAD"), detour]))
            if "commands" in clients:
                env[run_state.COMMANDS] = str(os.getpid())
        startup = import_module("kcache.run.site._kcache_startup")
        env |= {run_state.PROXY: startup.proxy_command(), run_state.SITE_FOLDER: boot}
    return env


def can_preload() -> bool:
    """Return whether LD_PRELOAD can hold kcache's path, which needs it to have no space, : or $.

    If not, Python programs load the C library themselves, in site/_kcache_startup.py.
    """
    return not any(character in _PACKAGE for character in " :$")


def may_exec() -> bool:
    """Return whether this process may exec the command, which PID 1 may not.

    PID 1 adopts all orphans, so after an exec the service would become the command's child, and a
    command that waits for all of its children would wait for it.
    """
    return os.getpid() != 1


def exec_command(command: list[str], env: dict[str, str]) -> None:
    """Replace this process by the command, as a shell would start it. Raise OSError on failure."""
    inherited = _inherited_signal_handlers()
    ours = {number: signal.signal(number, handler) for number, handler in inherited.items()}
    signal.pthread_sigmask(signal.SIG_SETMASK, _INHERITED_MASK)
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        import shutil

        script = shutil.which(command[0]) or command[0]  # a script with no #! line
        os.execve("/bin/sh", ["/bin/sh", script, *command[1:]], env)
    finally:
        for number, handler in ours.items():
            signal.signal(number, handler)


class Started(NamedTuple):
    """A command that native/launcher has started as this process's child, with what it needs."""

    log_name: str
    pid: int
    helper_pid: int  # that of `GroupSignals`, or 0
    log_fd: int
    socket_fd: int
    helper_fd: int


_log_name, *_numbers = os.environ.pop("_KCACHE_STARTED", "").split(" ")
STARTED = Started._make([_log_name, *map(int, _numbers)]) if _numbers else None

# native/launcher lists here which of SIGPIPE and SIGXFSZ were ignored before Python started.
# `python -m kcache` has no launcher, so both are then assumed to have had their default action.
_IGNORED_AT_START = os.environ.pop("_KCACHE_IGNORED_SIGNALS", "").split()
# As PID 1 it also blocks all signals, since the kernel would drop those that come before a handler.
_WAS_BLOCKED = "BLOCKED" in _IGNORED_AT_START
_INHERITED_MASK = () if _WAS_BLOCKED else signal.pthread_sigmask(signal.SIG_BLOCK, ())


def hold_signals(for_a_command: bool) -> None:
    """As PID 1, keep all signals pending if a command is to get them, and otherwise stop that."""
    if not may_exec():
        held = signal.valid_signals() if for_a_command else _INHERITED_MASK
        signal.pthread_sigmask(signal.SIG_SETMASK, held)


def _inherited_signal_handlers() -> dict[int, signal.Handlers]:
    """Return the actions that SIGPIPE and SIGXFSZ had before Python started and ignored them."""
    return {
        number: signal.SIG_IGN if number.name in _IGNORED_AT_START else signal.SIG_DFL
        for number in (signal.SIGPIPE, signal.SIGXFSZ)
    }


def _inherited_variables() -> dict[str, str]:
    """Return the environment with LC_CTYPE as it was at start, since Python sets it in locale C."""
    present = dict(os.environ)
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        at_start = os.fsdecode(file.read()).split("\0")
        present.pop("LC_CTYPE", None)
        for name, _, value in (each.partition("=") for each in at_start):
            if name == "LC_CTYPE":
                present[name] = value
    return present
