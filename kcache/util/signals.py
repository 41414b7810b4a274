"""Keep a program's signal handlers out of kcache's code.

Python runs a handler in the main thread, in the middle of whatever that is doing. If it raised,
say, a TimeoutError while kcache was reading a file, kcache would take that for the file's fault.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from kcache.util import logs
from kcache.util.logs import log

if TYPE_CHECKING:
    import logging

T = TypeVar("T")


def shielded(work: Callable[[], T]) -> T:
    """Return `work()`, which runs on another thread if a signal handler could interrupt this one.

    An exception from a handler then reaches the caller without passing through `work`, which runs
    on in the background. If no thread can be started, `work` runs on this one.
    """
    if not _has_handlers() or _thread.get_native_id() != (pid := os.getpid()):
        return work()
    results: list[T] = []
    records: list[logging.LogRecord] = []
    errors: list[BaseException] = []
    done = _thread.allocate_lock()
    done.acquire()

    def run() -> None:
        logs.held_back.set(records)  # the program may be holding the lock of a log handler
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        done.release()

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError as error:
        if "thread" not in str(error):
            raise
        return work()  # at a process limit, or while Python is ending
    while not done.acquire(timeout=0.2):
        if os.getpid() != pid:  # a handler has forked, and the thread did not come along
            return work()
    for record in records:
        log.handle(record)
    if errors:
        raise errors.pop()
    return results[0]


def _has_handlers() -> bool:
    """Return whether the program has set any Python signal handler.

    The default Ctrl-C handler does not count, since kcache never catches KeyboardInterrupt.
    """
    handlers = list(filter(callable, map(_signal.getsignal, range(1, _signal.NSIG))))
    return handlers not in ([], [_signal.default_int_handler])
