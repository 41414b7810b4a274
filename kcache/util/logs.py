"""The `kcache` logger, which carries all of kcache's warnings and traces."""

import logging
import sys
from contextlib import suppress
from contextvars import ContextVar

from kcache.util.errors import KcacheError
from kcache.util.text import printable

log = logging.getLogger("kcache")


def line(record: logging.LogRecord) -> str:
    return f"kcache: {record.levelname.lower()}: {record.getMessage()}\n"


class _UnlessConfigured(logging.Handler):
    """Prints to stderr, unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and len(log.handlers) == 1:
            with suppress(OSError, ValueError, AttributeError):  # stderr is full, closed or absent
                sys.stderr.write(line(record))


# If a thread sets this, its records are collected in the list for another thread to emit.
held_back: ContextVar[list[logging.LogRecord]] = ContextVar("held_back")


def _filter(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    if (records := held_back.get(None)) is not None:
        records.append(record)
    return records is None


def set_up(level: str | None) -> None:
    log.addFilter(_filter)
    if not log.handlers:
        log.addHandler(_UnlessConfigured())
    if level:
        log.setLevel(level.upper())


class Warnings:
    """Logs one warning for each topic, however many kernels trigger it."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def once(self, message: str, topic: str = "") -> bool:
        """Warn and return True if the topic is new. By default, the message is the topic."""
        if is_new := (topic or message) not in self._topics:
            self._topics.add(topic or message)
            log.warning("%s", message)
        return is_new


class DeploymentWarnings:
    """Logs and collects warnings that a build leaves out kernels that a program may need.

    With `is_strict` (`--strict`), any of them fails the build.
    """

    def __init__(self, is_strict: bool = False) -> None:
        self.messages: list[str] = []
        self.gaps: list[str] = []  # those of the messages that say that something is left out
        self.lacking_targets: list[str] = []  # those of the gaps that concern a whole target
        self._is_strict = is_strict

    def warn(self, message: str) -> None:
        self.messages.append(message)
        log.warning("%s", message)

    def leave_out(self, message: str) -> None:
        """Warn that something is left out, so that the result can't be pinned."""
        self.gaps.append(message)
        self.warn(message)

    def lacks_target(self, message: str) -> None:
        """Warn that something is left out for a whole target, which fails a check too."""
        self.lacking_targets.append(message)
        self.leave_out(message)

    def raise_if_incomplete(self, is_check: bool = False, is_pinned: bool = False) -> None:
        """Raise KcacheError for the warnings that --strict, a check or a pin can't accept."""
        fatal = self.gaps if is_pinned else self.lacking_targets if is_check else []
        if fatal := self.messages if self._is_strict else fatal:
            more = f" (and {len(fatal) - 1} more)" if len(fatal) > 1 else ""
            first = fatal[0].partition(":\n")[0]
            outcome = ". The pin was left as it was." if is_pinned else ""
            raise KcacheError(f"the deployment is incomplete: {first}{more}{outcome}")
