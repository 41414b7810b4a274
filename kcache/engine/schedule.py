"""In which order a batch is compiled, and which of it gets precompiled headers."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from kcache.model.reasons import Miss
from kcache.model.request import Job
from kcache.tools import tool
from kcache.tools.tool import Cost, Precompile

_SLOW_SECONDS = 1
_MOST_KEPT = 4  # headers that a batch makes only for later runs, since each is large
_MAKING, _USING = 1.3, 0.2  # what a precompiled header costs, where parsing its text costs 1


class Step(NamedTuple):
    """One compile of a plan."""

    number: int  # the job's
    precompile: Precompile


class _Group(NamedTuple):
    """Jobs that could share a precompiled header."""

    members: list[int]  # longest first
    parse: float  # the seconds of each that go into the headers that they share

    @property
    def saving(self) -> float:
        return self.parse * (len(self.members) * (1 - _USING) - _MAKING)


def costs(jobs: Sequence[Job], misses: Sequence[Miss], may_precompile: bool) -> list[Cost]:
    """The tools' guesses, raised to what earlier builds of the same source took."""
    guesses = (tool.of(job).cost(job) for job in jobs)
    return [
        cost._replace(
            seconds=max(cost.seconds, miss.seconds), group=cost.group if may_precompile else ""
        )
        for cost, miss in zip(guesses, misses, strict=True)
    ]


def plan(costs: Sequence[Cost], slots: int, keeps_headers: bool = False) -> list[Step]:
    """Longest first."""
    seconds = [cost.seconds for cost in costs]
    order = sorted(range(len(costs)), key=lambda number: -seconds[number])
    alike = defaultdict(list)
    for number in order:
        alike[costs[number].group].append(number)
    groups = [
        _Group(members, costs[members[0]].shared_seconds)
        for name, members in alike.items()
        if name and len(members) > 1
    ]
    modes = [Precompile.IF_KEPT if cost.group else Precompile.NEVER for cost in costs]
    slow = [members[0] for members in alike.values() if costs[members[0]].is_worth_keeping]
    for number in slow[:_MOST_KEPT] if keeps_headers else ():
        modes[number] = Precompile.ASIDE
    stage: dict[int, int] = {}
    for members, parse in _worth_a_header(groups, seconds, slots):
        for number in members:
            modes[number] = Precompile.SHARED
        # The first member makes the header. The others go to the back, so that no worker sits
        # waiting for it. A long compile keeps its place, since the wait adds little to its time.
        short = [number for number in members[1:] if seconds[number] < 3 * parse]
        stage |= dict.fromkeys(short, 2 if parse > _SLOW_SECONDS else 1)
    order.sort(key=lambda number: stage.get(number, 0))
    return [Step(number, modes[number]) for number in order]


def _worth_a_header(groups: list[_Group], seconds: list[float], slots: int) -> list[_Group]:
    """A header saves CPU time, but its group ends later than if it were compiled side by side.

    So the groups that would end last may go without one. Of those choices, this takes the one
    with the least product of wall time and CPU time.
    """

    def end(group: _Group) -> float:
        return seconds[group.members[0]] + group.parse * (_MAKING + _USING - 1)

    groups, longest = sorted(groups, key=end), max(seconds, default=0)
    # For the first n groups with a header, from none to all.
    cpu_times = accumulate((-group.saving for group in groups), initial=sum(seconds))
    ends = [0, *map(end, groups)]
    costs = [cpu * max(cpu / slots, longest, ends[n]) for n, cpu in enumerate(cpu_times)]
    return groups[: costs.index(min(costs))]
