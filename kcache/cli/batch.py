"""What `build` and `warm` print."""

import time
from collections import Counter
from collections.abc import Callable

from kcache import units
from kcache.cache.warm import Outcome, Progress
from kcache.cli.output import Output, one_line
from kcache.compiler import binary

_JSON_FIELDS = (
    "name",
    "key",
    "arch",
    "status",
    "reason",
    "error",
    "origin",
    "stored",
    "seconds",
    "defines",
    "log",
)


def run(
    output: Output, work: Callable[[Progress], list[Outcome]], store: str, lists_hits: bool
) -> list[Outcome]:
    started = time.monotonic()
    said: set[str] = set()  # a matrix or a second target mostly repeats the first one's words

    with output.progress("Building") as advance:

        def show(outcome: Outcome, total: int) -> None:
            advance(total)
            if outcome.status in ("missing", "stale"):
                output.problem(_line(outcome), outcome.status)
            elif outcome.status != "cached" or lists_hits:
                output.line(_line(outcome), outcome.status)
            message = outcome.error or _warnings(outcome)
            if message and message not in said:
                said.add(message)
                (output.error if outcome.error else output.note)(message)

        outcomes = work(show)

    counts = Counter(outcome.status for outcome in outcomes)
    parts = [
        f"{counts[s]} {s}" for s in ("built", "cached", "missing", "stale", "failed") if counts[s]
    ]
    took = units.format_duration(time.monotonic() - started)
    fetched = sum(outcome.origin == "remote" for outcome in outcomes)
    remote = f"; {fetched} came from the remote" if fetched else ""
    output.line(f"{', '.join(parts)} in {took}{remote}; store: {store}")
    output.result(
        **{status: counts[status] for status in ("built", "cached", "failed", "missing", "stale")},
        store=store,
        kernels=[{name: getattr(outcome, name) for name in _JSON_FIELDS} for outcome in outcomes],
    )
    return outcomes


def _warnings(outcome: Outcome) -> str:
    if outcome.status != "built":
        return ""
    is_empty = outcome.arch.startswith("sm_") and not binary.kernels(outcome.binary)
    hint = f"kcache: warning: {outcome.name} holds no kernel; a template needs a name expression"
    return outcome.log.rstrip() or (hint if is_empty else "")


def _line(outcome: Outcome) -> str:
    what = one_line(" ".join([outcome.name, *outcome.defines]))
    why = f": {outcome.reason}" if outcome.reason and outcome.status != "failed" else ""
    return f"{outcome.status:<7} {outcome.key or '':<12.12} {outcome.arch:<6} {what}{why}"


def exit_status(outcomes: list[Outcome]) -> int:
    return 0 if all(outcome.status in ("built", "cached") for outcome in outcomes) else 1
