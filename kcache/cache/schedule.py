"""In which order a batch is compiled, and which of it gets precompiled headers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kcache.compiler import pch
from kcache.request import Job

_SLOW_SECONDS = 1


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
    first: list[Step] = []
    later: list[Step] = []
    last: list[Step] = []
    for group, members in groups.items():
        shortest = seconds[members[-1]]
        # Making a header takes half again as long as compiling it once. That does not pay for a
        # few kernels that could run side by side and would then hold up the end.
        if not group or len(members) < 2 or (len(members) <= slots and 1.5 * shortest > share / 2):
            first += [Step(number, False) for number in members]
        else:
            maker, *users = (Step(number, True) for number in members)
            first.append(maker)
            # So that no worker sits waiting for a header that is slow to make.
            (last if shortest > _SLOW_SECONDS else later).extend(users)
    stages = (
        sorted(stage, key=lambda step: -seconds[step.number]) for stage in (first, later, last)
    )
    return [step for stage in stages for step in stage]
