"""For `warm`: find the artifacts that a recording names, since kcache can't build them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

from kcache.cache import artifacts
from kcache.cache.artifacts import Found
from kcache.cache.explain.details import LEGACY_MISS
from kcache.cache.lookup import Stores
from kcache.cache.outcome import Outcome
from kcache.inputs import source_versions
from kcache.inputs.recording import schema
from kcache.inputs.recording.reader import RecordedArtifact
from kcache.inputs.recording.schema import Record
from kcache.ipc.client import ServiceClient
from kcache.model import targets
from kcache.model.client_table import FRAMEWORKS
from kcache.model.reasons import Status
from kcache.store.old_formats import artifacts as legacy_artifacts
from kcache.util import units
from kcache.util.logs import DeploymentWarnings
from kcache.util.threads import in_threads

_FETCHES_AT_ONCE = 16


def outcomes(
    stores: Stores,
    service: ServiceClient | None,
    recorded: Sequence[RecordedArtifact],
    arch: Sequence[str],
    deployment: DeploymentWarnings,
) -> list[Outcome]:
    """Return an outcome for each recorded artifact that is for a target in `arch`, or for none.

    An empty `arch` selects all. With `service`, the remote is searched too. Artifacts that can't be
    found, and targets that the recording has none for, are warned of through `deployment`.
    """
    unique = {each.record["artifact"]: each for each in recorded}
    chosen = _for_targets((each.record for each in unique.values()), arch, deployment)
    found: dict[int, Found | None] = {}
    lookups = {n: partial(find, stores, service, record) for n, record in enumerate(chosen)}
    if lookups:  # the first goes alone, or every thread would start a service
        found[0] = lookups.pop(0)()
    in_threads(lookups, _FETCHES_AT_ONCE, found.__setitem__)
    outdated = _outdated_clients(chosen, deployment)
    unusable = {n for n, x in found.items() if x and legacy_artifacts.is_unusable(x.artifact)}
    if unusable:
        counted, example = units.count(len(unusable), "artifact"), chosen[min(unusable)].get("name")
        deployment.leave_out(f"{counted}, such as {example}, will miss: {LEGACY_MISS.explanation}")
    results = []
    for number, record in enumerate(chosen):
        client, kind = record.get("client", ""), record.get("kind", "artifact")
        name, target = record.get("name", "artifact"), record.get("made_for", "host")
        outcome = partial(Outcome, name, target, tool=client, generated=True)
        why = outdated.get(client) or unique[record["artifact"]].outdated
        why = why or (LEGACY_MISS.explanation if number in unusable else "")
        if why and not service:
            results.append(outcome(Status.STALE, reason=why))
        elif hit := found[number]:
            if service:
                context = hit.artifact.request.context
                stores.artifact_log.used(hit.artifact, context, None, by_a_program=False)
            results.append(outcome(Status.CACHED, hit.artifact.key, origin=hit.origin, stored=True))
        else:
            reason = f"{client}'s {kind} needs one run on that GPU"
            results.append(outcome(Status.MISSING, reason=reason))
    return results


def find(stores: Stores, service: ServiceClient | None, record: Record) -> Found | None:
    """Return the artifact that a record names. For a journal's miss, any variant of it will do."""
    request, _, key = record["artifact"].partition("/")
    ending = key[32:] if schema.is_from_a_journal(record) else key
    return next(artifacts.find(stores, service, request, lambda: ending), None)


def warn_of_missing(missing: Sequence[Outcome], deployment: DeploymentWarnings) -> None:
    for (client, target), count in Counter((x.tool, x.arch) for x in missing).items():
        example = next(x.name for x in missing if (x.tool, x.arch) == (client, target))
        deployment.leave_out(
            f"{units.count(count, 'artifact')} of {client} for {target}, such as {example},"
            " can't be built; to store them, run the program once on that GPU"
        )


def _capability(record: Record) -> int:
    """Return the compute capability that an artifact was made for, or 0 if it is for no GPU."""
    number = re.match(r"sm_(\d{2,3})", record.get("made_for", ""))
    return int(number[1]) if number else 0


def _for_targets(
    records: Iterable[Record], arch: Sequence[str], deployment: DeploymentWarnings
) -> list[Record]:
    wanted, recorded = {targets.number(target) for target in arch}, defaultdict(set)
    chosen = []
    for record in records:
        if capability := _capability(record):
            recorded[record.get("client")].add(capability)
        if not (wanted and capability) or capability in wanted:
            chosen.append(record)
    for client, capabilities in recorded.items():
        for number in sorted(wanted - capabilities):
            problem = f"no artifact of {client} is recorded for sm_{number}"
            deployment.lacks_target(f"{problem}; they need one run on that GPU, with --record")
    return chosen


def _outdated_clients(records: Sequence[Record], deployment: DeploymentWarnings) -> dict[str, str]:
    """Warn of each framework that is installed in a version that no record has. Return why."""
    recorded, outdated = defaultdict(set), {}
    for record in records:
        if not schema.is_from_a_journal(record) and record.get("client") in FRAMEWORKS:
            recorded[record["client"]].add(_public(record.get("release", "")))
    for client, versions in recorded.items():
        here = source_versions.of_installed(package := FRAMEWORKS[client].package)
        if here and _public(here.version) not in versions:
            then = ", ".join(sorted(versions))
            outdated[client] = f"recorded with {package} {then}, but this is {here.version}"
            deployment.warn(f"{client}'s artifacts were {outdated[client]}; record them again")
    return outdated


def _public(version: str) -> str:
    """Drop a version's local part, such as +cu130, which a package's metadata may lack."""
    return version.partition("+")[0]
