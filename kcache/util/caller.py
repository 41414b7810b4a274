"""The process on whose behalf this code runs.

That is this process itself, except in the desk and the service. They work for several programs at
once, and set `current` for each message.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple


class CallerContext(NamedTuple):
    """What a call means depends on these facts about the process that made it."""

    cwd: str  # empty if that folder has been deleted
    command: Sequence[str] = ()  # its arguments, without that of a Python interpreter
    environments: Sequence[Mapping[str, str]] = ()  # at each time when the compiler would read it


current: ContextVar[CallerContext | None] = ContextVar("caller", default=None)


def cwd() -> str:
    """Return the caller's working directory. Raises FileNotFoundError if it has been deleted."""
    if (context := current.get()) is None:
        return os.getcwd()
    if not context.cwd:
        raise FileNotFoundError("the working directory has been deleted")
    return context.cwd


def command() -> Sequence[str]:
    return context.command if (context := current.get()) else sys.orig_argv[1:]


def environments() -> Sequence[Mapping[str, str]]:
    """Return the caller's variables: any earlier ones that still count, and then today's."""
    return context.environments if (context := current.get()) else (os.environ,)
