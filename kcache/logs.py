"""kcache's warnings and traces go through the `kcache` logger."""

import logging
import sys


class _UnlessConfigured(logging.Handler):
    """Prints to stderr, but leaves that to a program that has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and len(logging.getLogger("kcache").handlers) == 1:
            try:
                sys.stderr.write(f"kcache: {record.levelname.lower()}: {record.getMessage()}\n")
            except Exception:
                self.handleError(record)


def set_up(level: str | None) -> None:
    logger = logging.getLogger("kcache")
    if not logger.handlers:
        logger.addHandler(_UnlessConfigured())
    if level:
        logger.setLevel(level.upper())
