"""For `inspect RECORDING`: the state of each recorded kernel, as `warm --check` finds it."""

from collections.abc import Sequence
from typing import NamedTuple

from kcache.admin import queries
from kcache.cache import recorded_keys
from kcache.cache.batch import Batch
from kcache.cache.lookup import Stores
from kcache.cache.outcome import Outcome
from kcache.cache.resolver import Resolver
from kcache.inputs import sources
from kcache.inputs.recording.reader import RecordedArtifact
from kcache.ipc.client import ServiceClient
from kcache.model.client import Registry
from kcache.model.reasons import State, Status
from kcache.settings import Settings
from kcache.util.logs import DeploymentWarnings


class Recorded(NamedTuple):
    """One recorded kernel for one target."""

    package: str  # the Python package that asked for the kernel; empty if unknown
    outcome: Outcome

    @property
    def state(self) -> Status | State:
        return State.FRESH if self.outcome.status is Status.CACHED else self.outcome.status


def kernels(
    settings: Settings,
    stores: Stores,
    resolver: Resolver,
    service: ServiceClient,
    clients: Registry,
    path: str,
    arch: Sequence[str],
    deployment: DeploymentWarnings,
) -> list[Recorded]:
    """Look up each kernel of the recording at `path`, and return the results sorted by package.

    With no target in `arch` or the settings, and no GPU, look up the targets that the stores have
    entries for. `deployment` collects the warnings, such as for kernels that can't be built here.
    """
    settings = queries.with_a_target(settings, stores)
    artifacts: list[RecordedArtifact] = []
    items = sources.items(settings, clients.profile, [path], arch, (), deployment, artifacts)
    batch = Batch(stores, resolver, service, items, deployment, None)
    batch.check()
    found = [Recorded(items[n].spec.package, o) for n, o in sorted(batch.outcomes.items())]
    wanted = sources.resolved(arch)
    named, _ = recorded_keys.outcomes(stores, resolver, artifacts, wanted, deployment, True)
    found += (Recorded(outcome.tool, outcome) for outcome in named)
    return sorted(found, key=lambda kernel: kernel.package)
