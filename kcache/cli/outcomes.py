"""Show the progress and results of `build` and `warm`."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import fields

from kcache.cache.outcome import Outcome, Progress
from kcache.cli.output import Output, one_line, tool_tag
from kcache.model.reasons import Origin, Reason, Status
from kcache.tools import binaries
from kcache.util import units

_JSON_FIELDS = [f.name for f in fields(Outcome) if f.name not in ("binary", "generated")]


def run_and_show(
    output: Output, work: Callable[[Progress], list[Outcome]], store: str, lists_hits: bool
) -> list[Outcome]:
    """Run `work`, print outcomes as they arrive and then a summary, and return the outcomes.

    Kernels that were already cached get a line only with `lists_hits`. `store` is the store's
    folder, for the summary.
    """
    started = time.monotonic()
    # A kernel's variants and targets mostly give the same message, so print each only once.
    said: set[tuple[str, str]] = set()

    def say(
        print_it: Callable[[str], None], outcome: Outcome, message: str, heading: str = ""
    ) -> None:
        if (outcome.name, message) not in said:
            said.add((outcome.name, message))
            print_it(heading + message)

    with output.progress("Building") as advance:

        def show(outcome: Outcome, total: int) -> None:
            advance(total)
            if outcome.status in (Status.MISSING, Status.STALE):
                output.problem(_line(outcome), outcome.status)
            elif outcome.status is not Status.CACHED or lists_hits:
                output.line(_line(outcome), outcome.status)
            if outcome.error:
                say(output.error, outcome, outcome.error)
            elif not outcome.generated and (warnings := _warnings(outcome)):
                heading = f"kcache: warning: {_label(outcome)} for {outcome.arch}"
                say(output.note, outcome, warnings, heading)

        outcomes = work(show)

    # The logs of kernels that a client generated were not printed above, so count them.
    logs = [o.log for o in outcomes if o.generated and o.status is Status.BUILT and o.log.strip()]
    if logs:
        output.note(
            f"kcache: the compiler had remarks on {units.count(len(logs), 'kernel')} of CuPy's or"
            " another client's; `kcache inspect NAME --log` shows them"
        )
    counts = Counter(outcome.status for outcome in outcomes)
    parts = [f"{counts[s]} {s}" for s in Status if counts[s]]
    took = units.format_duration(time.monotonic() - started)
    fetched = sum(outcome.origin is Origin.REMOTE for outcome in outcomes)
    remote = f"; {fetched} came from the remote" if fetched else ""
    output.line(f"{', '.join(parts) or 'Nothing to build'} in {took}{remote}; store: {store}")
    output.result(
        **{status.value: counts[status] for status in Status},
        store=store,
        kernels=[{name: getattr(outcome, name) for name in _JSON_FIELDS} for outcome in outcomes],
    )
    return outcomes


def _warnings(outcome: Outcome) -> str:
    """Return the text that follows a warning's heading, or "" if there is nothing to warn of.

    Only a new, successful build warns: with the compiler's log, or else if its cubin has no kernel.
    """
    if outcome.status is not Status.BUILT or outcome.refused:
        return ""
    if outcome.log.strip():
        return f":\n{outcome.log.rstrip()}"
    is_empty = outcome.arch.startswith("sm_") and not binaries.kernels(outcome.binary)
    return " holds no kernel; a template needs a name expression" if is_empty else ""


def _label(outcome: Outcome) -> str:
    return one_line(" ".join([outcome.name, *outcome.defines])) + tool_tag(outcome.tool)


def _line(outcome: Outcome) -> str:
    why = f": {outcome.reason}" if outcome.reason and outcome.status is not Status.FAILED else ""
    why += f" ({outcome.cause})" if outcome.cause and why == f": {Reason.NEW}" else ""
    why += " (cached compile error)" if outcome.refused and outcome.stored else ""
    cells = f"{outcome.status:<7} {outcome.key or '':<12.12} {outcome.arch:<6}"
    return f"{cells} {_label(outcome)}{why}"


def exit_status(outcomes: list[Outcome]) -> int:
    return 0 if all(outcome.status in (Status.BUILT, Status.CACHED) for outcome in outcomes) else 1
