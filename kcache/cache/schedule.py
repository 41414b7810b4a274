"""In which order a batch is compiled, and which of it gets precompiled headers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kcache.compiler import pch
from kcache.request import Job


class Step(NamedTuple):
    number: int  # the job's
    precompile: bool


def plan(
    jobs: Sequence[Job], slots: int, use_pch: bool, recorded: Mapping[str, float]
) -> list[Step]:
    """Longest first. `recorded` has the seconds that earlier builds took, by source digest."""
    seconds = [
        max(recorded.get(job.request.source_digest, 0), pch.estimated_seconds(job)) for job in jobs
    ]
    groups = defaultdict(list)
    for number in sorted(range(len(jobs)), key=lambda number: -seconds[number]):
        groups[pch.group(jobs[number]) if use_pch else ""].append(number)
    share = sum(seconds) / slots
    leaders: list[tuple[float, Step]] = []
    followers: list[tuple[bool, float, Step]] = []
    for group, members in groups.items():
        shortest = seconds[members[-1]]
        # Making a header takes half again as long as compiling it once. That does not pay for a
        # few kernels that could run side by side and would then hold up the end.
        if not group or len(members) < 2 or (len(members) <= slots and 1.5 * shortest > share / 2):
            leaders += [(-seconds[number], Step(number, False)) for number in members]
        else:
            leaders.append((-1.5 * seconds[members[0]], Step(members[0], True)))
            # Last come those whose header takes longest to make, so that none waits for it.
            followers += [(shortest > 1, -seconds[n], Step(n, True)) for n in members[1:]]
    return [step for _, step in sorted(leaders)] + [step for _, _, step in sorted(followers)]
