"""In which order a batch is compiled, and which of it gets precompiled headers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from kcache.model.request import Job
from kcache.tools.nvrtc import leading_includes as pch

_SLOW_SECONDS = 1
_BYTES_PER_SECOND = 200_000
_MAKING, _USING = 1.3, 0.2  # what a precompiled header costs, where parsing its text costs 1


class Step(NamedTuple):
    number: int  # the job's
    precompile: bool


class _Group(NamedTuple):
    members: list[int]  # longest first
    parse: float  # the seconds of each that go into the headers that they share

    @property
    def saving(self) -> float:
        return self.parse * (len(self.members) * (1 - _USING) - _MAKING)


def plan(
    jobs: Sequence[Job], slots: int, use_pch: bool, recorded: Mapping[str, float]
) -> list[Step]:
    """Longest first. `recorded` has the seconds that earlier builds took, by source digest."""
    seconds = [
        max(recorded.get(job.request.source_digest, 0), _estimate(job.request.source))
        for job in jobs
    ]
    order = sorted(range(len(jobs)), key=lambda number: -seconds[number])
    alike = defaultdict(list)
    for number in order if use_pch else ():
        alike[pch.group(jobs[number])].append(number)
    groups = [
        _Group(members, pch.parse_seconds(pch.split(jobs[members[0]].request).prefix))
        for name, members in alike.items()
        if name and len(members) > 1
    ]
    precompiled: set[int] = set()
    stage: dict[int, int] = {}
    for members, parse in _worth_a_header(groups, seconds, slots):
        precompiled.update(members)
        # The first makes the header. So that no worker sits waiting for it, the rest come later,
        # but for those so long that the wait is nothing to them.
        short = [number for number in members[1:] if seconds[number] < 3 * parse]
        stage |= dict.fromkeys(short, 2 if parse > _SLOW_SECONDS else 1)
    order.sort(key=lambda number: stage.get(number, 0))
    return [Step(number, number in precompiled) for number in order]


def _estimate(source: str) -> float:
    return pch.parse_seconds(source) + len(source) / _BYTES_PER_SECOND


def _worth_a_header(groups: list[_Group], seconds: list[float], slots: int) -> list[_Group]:
    """A header saves CPU time, but its group ends later than if it were compiled side by side.

    So the last to end may go without: as many as make wall time times CPU time the least.
    """

    def end(group: _Group) -> float:
        return seconds[group.members[0]] + group.parse * (_MAKING + _USING - 1)

    groups, longest = sorted(groups, key=end), max(seconds, default=0)
    # For the first n groups with a header, from none to all.
    cpu_times = accumulate((-group.saving for group in groups), initial=sum(seconds))
    ends = [0, *map(end, groups)]
    costs = [cpu * max(cpu / slots, longest, ends[n]) for n, cpu in enumerate(cpu_times)]
    return groups[: costs.index(min(costs))]
