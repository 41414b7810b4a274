"""The process on whose behalf this code runs.

That is this process itself, except in the proxy and the service. They work for several programs
at once, and set `current` for each message.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import NamedTuple


class CallerContext(NamedTuple):
    """The state of the calling process that affects what a call means."""

    cwd: str  # empty if that folder has been deleted
    command: Sequence[str] = ()  # the command line
    environments: Sequence[Mapping[str, str]] = ()  # see `environments()`


current: ContextVar[CallerContext | None] = ContextVar("caller", default=None)


def cwd() -> str:
    """Return the caller's working directory. Raise FileNotFoundError if it has been deleted."""
    if (context := current.get()) is None:
        return os.getcwd()
    if not context.cwd:
        raise FileNotFoundError("the working directory has been deleted")
    return context.cwd


def display_path(path: str) -> str:
    """Return a path for display: relative to the caller's working directory, if it is below it."""
    with suppress(OSError):
        return path.removeprefix(f"{cwd()}/")
    return path


def command() -> Sequence[str]:
    """Return the caller's command line; for this process, without the Python interpreter."""
    return context.command if (context := current.get()) else sys.orig_argv[1:]


def environments() -> Sequence[Mapping[str, str]]:
    """Return the caller's environment variables, as a series of snapshots with the newest last.

    A compiler library reads some variables only once, so the proxy also has the snapshots from when
    it was loaded and when a link began. The service has no snapshots at all.
    """
    return context.environments if (context := current.get()) else (os.environ,)
