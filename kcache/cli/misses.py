"""Show misses for `inspect` and `run --audit`, as text or as JSON fields."""

from typing import Any

from kcache.admin.misses import Missed, by_cause
from kcache.cli.output import Output, kind_tag, one_line
from kcache.model.reasons import Reason
from kcache.util import diffs, units

_LINES_OF_A_DIFF = 4  # added lines, and as many removed ones, when several misses are listed


def fields(missed: Missed) -> dict[str, Any]:
    miss = missed.miss
    return {
        "name": missed.name,
        "client": missed.client,
        "kind": missed.kind or None,
        "arch": missed.arch,
        "defines": missed.defines,
        "reason": miss.explanation,
        "cause": miss.cause or None,
        "changes": [change._asdict() for change in miss.changes],
        "nearest": miss.nearest or None,
        "count": missed.times,
        "last_missed": missed.last,
        "state": missed.state,
    }


def print_by_cause(output: Output, misses: list[Missed], with_states: bool = True) -> None:
    for cause, group in by_cause(misses).items():
        heading = cause or "nothing like it was built before"
        output.line(f"{one_line(heading)}: {units.count(len(group), 'kernel')}")
        for missed in group:
            _print(output, missed, missed.state if with_states else "", is_brief=len(misses) > 1)
        output.line()


def _print(output: Output, missed: Missed, state: str, is_brief: bool) -> None:
    name, arch, miss, count, time, _, defines, client, kind = missed
    when = f"{units.count(count, 'time')}, last {(time or '')[:19].replace('T', ' ')} UTC"
    tag = kind_tag(client, kind) if kind else ""
    cells = [state and f"{state:<7}", one_line(" ".join([name, *defines])) + tag, arch, when]
    output.line(f"  {'  '.join(filter(None, cells))}", state)
    nearest = f"; the nearest entry is {miss.nearest[:12]}" if miss.nearest else ""
    if nearest or miss.kind is not Reason.NEW:
        output.line(f"    {miss.explanation}{nearest}")
    for diff in filter(None, (change.diff for change in miss.changes)):
        output.diff("\n".join(diffs.changed_lines(diff, _LINES_OF_A_DIFF)) if is_brief else diff)
