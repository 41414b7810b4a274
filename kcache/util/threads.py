"""Run many tasks at once, in a way that Ctrl-C can stop."""

import queue
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def in_threads(
    tasks: Mapping[int, Callable[[], T]], threads: int, finish: Callable[[int, T], None]
) -> None:
    """Start `tasks` in order on up to `threads` threads, and wait for them all.

    As each ends, call `finish(its key, its result)` on this thread. If a task raises, raise that
    here and start no more. The threads are daemons, so that Ctrl-C waits for none of them.
    """
    waiting = list(tasks.items())[::-1]
    done: queue.SimpleQueue[tuple[int, T] | BaseException] = queue.SimpleQueue()

    def work() -> None:
        while True:
            try:
                number, task = waiting.pop()
            except IndexError:
                return
            try:
                done.put((number, task()))
            except BaseException as error:
                done.put(error)

    try:
        started = 0
        with suppress(RuntimeError):  # at a process limit, continue with fewer threads
            while started < min(threads, len(tasks)):
                threading.Thread(target=work, daemon=True).start()
                started += 1
        if not started:
            work()
        for _ in tasks:
            if isinstance(result := done.get(), BaseException):
                raise result
            finish(*result)
    finally:
        waiting.clear()
