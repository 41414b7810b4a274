"""Make `__DATE__` and `__TIME__` true: an entry that uses one hits only while its value holds.

A compiler does not say whether it has expanded them, and code may compute with them and leave no
trace. So a compile counts as using each one that its text names outside a comment.
"""

import os
import re
import time
from collections.abc import Iterable
from functools import lru_cache

from kcache.model.entry import Entry
from kcache.model.request import Clock, Job, Request
from kcache.util import caller, text

VARIABLE = "SOURCE_DATE_EPOCH"
TIME = "__TIME__"

_FORMATS = {"__DATE__": "%Y-%m-%d", TIME: "%H:%M:%S"}
_LATEST = 253402300799  # the end of the year 9999, as in gcc
_COMMENT_OR_LITERAL = rb"""(?s)//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"""
_RAW_STRING = rb'\b(u8|[uUL])?R"[^\s()\\"]{0,16}\('
# For each macro: its name, and the pieces from which `##` could paste that.
_SPELLINGS = {
    "__DATE__": (rb"\b__(DATE|TIMESTAMP)__\b", rb"\b(__DAT?|__DATE_?|_?DATE__|ATE__)\b"),
    TIME: (rb"\b__(TIME|TIMESTAMP)__\b", rb"\b(__TIM?|__TIME_?|_?TIME__|IME__)\b"),
}


def now() -> Clock:
    """Return the time that the caller's compile would see."""
    fixed = (caller.environments() or [os.environ])[-1].get(VARIABLE, "")
    if re.fullmatch("[0-9]{1,12}", fixed) and int(fixed) <= _LATEST:
        return Clock(int(fixed), is_fixed=True)
    seconds = int(time.time())
    return Clock(seconds + time.localtime(seconds).tm_gmtoff)


def stamped(job: Job) -> Job:
    """Return the job with a clock, so that other processes compile and check it for one time."""
    return job if job.clock else job._replace(clock=now())


def shown(macros: Iterable[str], clock: Clock) -> str:
    """Return what these macros tell of the time."""
    return " ".join(
        time.strftime(_FORMATS.get(name, "%c"), time.gmtime(clock.seconds)) for name in macros
    )


def holds(macros: tuple[str, ...], built: Clock, job: Job) -> bool:
    return not macros or shown(macros, built) == shown(macros, job.clock or now())


def is_fleeting(entry: Entry) -> bool:
    """Return whether an entry holds for just one second."""
    return TIME in entry.clock_macros and not entry.clock.is_fixed


def macros_of(request: Request, headers: Iterable[bytes]) -> tuple[str, ...]:
    """Return the macros that a request uses, given the text of the headers that it has read."""
    own = (request.source, *request.options, *request.name_expressions)
    texts = [*map(text.encode, (*own, *dict(request.headers).values())), *headers]
    found = set[str]().union(*map(_named_in, texts))
    return tuple(name for name in _FORMATS if name in found)


@lru_cache(4096)  # a worker's compiles mostly read the same headers
def _named_in(code: bytes) -> frozenset[str]:
    code = code.replace(b"\0", b"")  # as in UTF-16
    if not any(piece in code for piece in (b"__DA", b"__TI", b"ATE__", b"IME__")):
        return frozenset()
    # Literals are kept. A quote in a raw string could put them out of step, so it keeps comments.
    code = re.sub(rb"\\\r?\n", b"", code)
    code = code if re.search(_RAW_STRING, code) else re.sub(_COMMENT_OR_LITERAL, rb"\1 ", code)
    return frozenset(name for name, each in _SPELLINGS.items() if re.search(b"|".join(each), code))
