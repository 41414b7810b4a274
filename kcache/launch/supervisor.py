"""`kcache run`: what it tells the command's processes, and how it watches over them."""

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from kcache.launch import environment as hook
from kcache.support.settings import Settings

RECORDING = "KCACHE_RUN_RECORDING"
MARKS = "KCACHE_RUN_MARKS"  # a folder in which the command's processes say what happened
HOOKED, MISSED = "hooked", "missed"

_FORWARDED = {
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM,
    signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM,
}  # fmt: skip
_FROM_THE_TERMINAL = 0x80  # SI_KERNEL


def environment(settings: Settings) -> dict[str, str]:
    """With absolute paths, since the command may change its working directory."""
    added = {
        "KCACHE_DIR": settings.dir,
        "KCACHE_LAYERS": os.pathsep.join(settings.layers),
        "KCACHE_FROZEN": "1" if settings.frozen else "",
    }
    return hook.environment() | {name: value for name, value in added.items() if value}


def leave_mark(name: str) -> None:
    if folder := os.environ.get(MARKS):
        with suppress(OSError):
            os.close(os.open(f"{folder}/{name}", os.O_CREAT | os.O_WRONLY, 0o600))


def supervise(command: Sequence[str], env: Mapping[str, str]) -> int:
    """Run the command and pass signals on. Returns its status, negative if a signal ended it."""
    waited = {*_FORWARDED, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, waited)
    pid = os.posix_spawnp(
        command[0], [*command], env, setsigmask=mask, setsigdef=hook.IGNORED_BY_PYTHON
    )
    while True:
        received = signal.sigwaitinfo(waited)
        if received.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
        elif received.si_code != _FROM_THE_TERMINAL or received.si_signo == signal.SIGHUP:
            os.kill(pid, received.si_signo)  # Ctrl-C has reached it already


def exit_like(status: int) -> NoReturn:
    if status < 0:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    raise SystemExit(status if status >= 0 else 128 - status)
