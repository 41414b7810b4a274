"""Decide the order of compiles, and which of them use a precompiled header (PCH)."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from kcache import tools
from kcache.model.request import Job
from kcache.tools.running import Cost, Precompile

_SLOW_SECONDS = 1
_MOST_FOR_LATER_RUNS = 4  # PCHs that a batch builds only for later runs; each is large
# The time to build a PCH and the time to use one, as multiples of the time to parse its headers.
_BUILD_COST, _USE_COST = 1.3, 0.2


class Step(NamedTuple):
    """One compile of a plan: which job, and whether it uses or builds a PCH."""

    number: int  # the job's position in the list of costs
    precompile: Precompile


class _Group(NamedTuple):
    """Jobs that could share a precompiled header."""

    members: list[int]  # job numbers; the first one builds the PCH
    parse: float  # the seconds that each member spends parsing the shared headers

    @property
    def saving(self) -> float:
        return self.parse * (len(self.members) * (1 - _USE_COST) - _BUILD_COST)


def costs(jobs: Sequence[Job], may_precompile: bool) -> list[Cost]:
    """Return each job's estimated cost, raised to the time of an earlier compile, if longer.

    Unless `may_precompile`, the costs name no group, so that no job gets a PCH.
    """
    estimates = []
    for job in jobs:
        cost = tools.of(job).cost(job)
        group = cost.group if may_precompile else ""
        estimates.append(cost._replace(seconds=max(cost.seconds, job.seconds), group=group))
    return estimates


def plan(costs: Sequence[Cost], slots: int, has_pch_folder: bool = False) -> list[Step]:
    """Return a batch's compiles in the order to start them, if `slots` of them run at once.

    The longest go first, but short ones that would wait for a PCH go last. With `has_pch_folder`,
    PCHs outlive the service, so a few slow groups build one for later runs.
    """
    seconds = [cost.seconds for cost in costs]
    order = sorted(range(len(costs)), key=lambda number: -seconds[number])
    groups = _groups(costs, order)
    shared = _worth_a_pch(groups, seconds, slots)
    modes = _pch_modes(costs, shared)
    slow = [members[0] for members, _ in groups if costs[members[0]].is_worth_a_pch]
    if has_pch_folder:
        for number in slow[:_MOST_FOR_LATER_RUNS]:
            modes[number] = max(modes[number], Precompile.INLINE)
    stage: dict[int, int] = {}
    for members, parse in shared:
        # The first member builds the PCH. The others go to the back, so that no worker sits
        # waiting for it. A long compile keeps its place, since the wait adds little to its time.
        short = [number for number in members[1:] if seconds[number] < 3 * parse]
        stage |= dict.fromkeys(short, 2 if parse > _SLOW_SECONDS else 1)
    order.sort(key=lambda number: stage.get(number, 0))
    return [Step(number, modes[number]) for number in order]


def plan_speculative(costs: Sequence[Cost], slots: int) -> list[Step]:
    """Return speculative compiles in the order to start them, if `slots` of them run at once.

    `costs` is in the order in which the program should need the kernels. Each compile is due to
    start its own duration before that time, so that a slow one is ready in time.
    """
    seconds = [cost.seconds for cost in costs]
    shared = _worth_a_pch(_groups(costs, range(len(costs))), seconds, slots)
    for members, parse in shared:
        for number in members:
            build_cost = _BUILD_COST if number == members[0] else 0
            seconds[number] += parse * (build_cost + _USE_COST - 1)
    asked_at = list(accumulate(each / slots for each in seconds))
    order = sorted(range(len(costs)), key=lambda number: asked_at[number] - seconds[number])
    modes = _pch_modes(costs, shared)
    return [Step(number, modes[number]) for number in order]


def _groups(costs: Sequence[Cost], order: Iterable[int]) -> list[_Group]:
    """Group the jobs that could share a PCH, with each group's members in `order`."""
    alike = defaultdict(list)
    for number in order:
        alike[costs[number].group].append(number)
    return [_Group(each, costs[each[0]].shared_seconds) for name, each in alike.items() if name]


def _pch_modes(costs: Sequence[Cost], shared: list[_Group]) -> list[Precompile]:
    """Return each job's PCH mode, given the groups that are to share one."""
    sharing = {number for group in shared for number in group.members}
    unshared = (Precompile.IF_CACHED if cost.group else Precompile.NEVER for cost in costs)
    return [Precompile.SHARED if n in sharing else mode for n, mode in enumerate(unshared)]


def _worth_a_pch(groups: list[_Group], seconds: list[float], slots: int) -> list[_Group]:
    """Return the groups that should share a PCH.

    A PCH saves CPU time, but its group ends later than if all members compiled side by side. So the
    groups that would end last go without, if idle cores then finish the whole batch sooner.
    """

    def end(group: _Group) -> float:
        return seconds[group.members[0]] + group.parse * (_BUILD_COST + _USE_COST - 1)

    groups = sorted((group for group in groups if len(group.members) > 1), key=end)
    longest = max(seconds, default=0)
    # Item n of each sequence below is for giving a PCH to the first n groups.
    cpu_times = accumulate((-group.saving for group in groups), initial=sum(seconds))
    ends = [0, *map(end, groups)]
    walls = [(max(cpu / slots, longest, ends[n]), cpu) for n, cpu in enumerate(cpu_times)]
    return groups[: walls.index(min(walls))]
