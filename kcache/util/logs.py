"""The `kcache` logger, which carries all of kcache's warnings and traces.

A hit logs nothing, so `logging` is imported only for the first record that someone may want.
"""

import sys
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from kcache.util.errors import KcacheError
from kcache.util.text import printable

if TYPE_CHECKING:
    from logging import Logger, LogRecord

# If a thread sets this, its records are collected in the list for another thread to emit.
held_back: "ContextVar[list[LogRecord]]" = ContextVar("held_back")


def line(record: "LogRecord") -> str:
    return f"kcache: {record.levelname.lower()}: {record.getMessage()}\n"


class _LazyLogger:
    """Stands for the logger, and drops traces while nobody can have asked for them."""

    is_set_up = False

    def __getattr__(self, name: str) -> Any:
        if name in ("debug", "info") and "logging" not in sys.modules:
            return lambda *_, **__: None
        try:
            import logging
        except (ImportError, OSError):  # as with no descriptor left, which must not end a program
            return partial(_print, name)
        logger = logging.getLogger("kcache")
        if self.is_set_up and _filter not in logger.filters:
            _add_handler(logger)
        return getattr(logger, name)


log = cast("Logger", _lazy := _LazyLogger())


def set_up(level: str | None) -> None:
    """Have records printed to stderr, unless the program sets up logging of its own."""
    _lazy.is_set_up = True
    if level:
        log.setLevel(level.upper())


def _print(level: str, message: str, *values: object) -> None:
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"kcache: {level}: {printable(message % values)}\n")


def _add_handler(logger: "Logger") -> None:
    import logging

    class UnlessConfigured(logging.Handler):
        def emit(self, record: "LogRecord") -> None:
            if not logging.getLogger().handlers and len(logger.handlers) == 1:
                with suppress(
                    OSError, ValueError, AttributeError
                ):  # stderr is full, closed or absent
                    sys.stderr.write(line(record))

    if not logger.handlers:
        logger.handlers = [UnlessConfigured()]  # so that two threads can't add one each
    logger.addFilter(_filter)


def _filter(record: "LogRecord") -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    if (records := held_back.get(None)) is not None:
        records.append(record)
    return records is None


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
