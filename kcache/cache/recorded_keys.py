"""For `warm`: find the entries that a recording names by key, since no tool can build them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

from kcache.cache.lookup import Stores
from kcache.cache.outcome import Outcome
from kcache.cache.resolver import Resolver
from kcache.inputs import source_versions
from kcache.inputs.recording import schema
from kcache.inputs.recording.reader import RecordedArtifact
from kcache.inputs.recording.schema import Record
from kcache.ipc.answer import Answer
from kcache.model import targets
from kcache.model.client_table import FRAMEWORKS
from kcache.model.reasons import Status
from kcache.store.files import Address
from kcache.store.old_formats import faults
from kcache.util import units
from kcache.util.logs import DeploymentWarnings
from kcache.util.threads import in_threads

_FETCHES_AT_ONCE = 16


def outcomes(
    stores: Stores,
    resolver: Resolver,
    recorded: Sequence[RecordedArtifact],
    arch: Sequence[str],
    deployment: DeploymentWarnings,
    is_check: bool,
) -> tuple[list[Outcome], list[Address]]:
    """Return an outcome for each record that is for a target in `arch` or for none, and the hits.

    An empty `arch` selects all. Unless `is_check`, the remote is searched too. Entries that can't
    be used, and targets that the recording has none for, are warned of through `deployment`.
    """

    def find(record: Record) -> Answer | None:
        return next(resolver.by_key(*key_of(record), may_fetch=not is_check), None)

    unique = {each.record["artifact"]: each for each in recorded}
    chosen = _for_targets((each.record for each in unique.values()), arch, deployment)
    found: dict[int, Answer | None] = {}
    lookups = {number: partial(find, record) for number, record in enumerate(chosen)}
    if lookups:  # the first goes alone, or every thread would start a service
        found[0] = lookups.pop(0)()
    in_threads(lookups, _FETCHES_AT_ONCE, found.__setitem__)
    outdated = _outdated_clients(chosen, deployment)
    unusable = {n for n, x in found.items() if x and faults.is_never_served(x.entry)}
    if unusable:
        counted, example = units.count(len(unusable), "artifact"), chosen[min(unusable)].get("name")
        deployment.leave_out(f"{counted}, such as {example}, will miss: {faults.MISS.explanation}")
    results = []
    for number, record in enumerate(chosen):
        client, kind = record.get("client", ""), record.get("kind", "artifact")
        name, target = record.get("name", "artifact"), record.get("made_for", "host")
        outcome = partial(Outcome, name, target, tool=client, generated=True)
        why = outdated.get(client) or unique[record["artifact"]].outdated
        why = why or (faults.MISS.explanation if number in unusable else "")
        if why and is_check:
            results.append(outcome(Status.STALE, reason=why))
        elif hit := found[number]:
            if not is_check:
                stores.usage_log.used(hit.entry, hit.entry.built.context, None, by_a_program=False)
            results.append(outcome(Status.CACHED, hit.entry.key, origin=hit.origin, stored=True))
        else:
            subject = f"the {kind}" if client == kind else f"{client}'s {kind}"
            reason = f"{subject} needs one run {_where(target)}"
            results.append(outcome(Status.MISSING, reason=reason))
    return results, [Address.of(hit.entry) for hit in found.values() if hit]


def key_of(record: Record) -> tuple[str, str]:
    """Return a record's request and how its key ends. For a miss, any variant will do."""
    request, _, key = record["artifact"].partition("/")
    return request, key[32:] if schema.is_from_a_journal(record) else key


def warn_of_missing(missing: Sequence[Outcome], deployment: DeploymentWarnings) -> None:
    for (client, target), count in Counter((x.tool, x.arch) for x in missing).items():
        example = next(x.name for x in missing if (x.tool, x.arch) == (client, target))
        deployment.leave_out(
            f"{units.count(count, 'artifact')} of {client} for {target}, such as {example},"
            f" can't be built; to store them, run the program once {_where(target)}"
        )


def _where(target: str) -> str:
    return "with this store" if target == "host" else "on that GPU"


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
