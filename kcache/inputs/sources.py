"""Turn the arguments of `warm` (kernels, manifests, recordings and the journal) into jobs."""

import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from kcache import tools
from kcache.inputs import kernel, manifest
from kcache.inputs.kernel import Kernel, KernelSpec, PathLike
from kcache.inputs.recording import jsonl, reader
from kcache.inputs.recording.journal import Journal
from kcache.inputs.recording.reader import RecordedArtifact
from kcache.inputs.recording.schema import Record
from kcache.model import targets
from kcache.model.client import FindProfile
from kcache.model.reasons import Verdict
from kcache.model.request import Job
from kcache.settings import Settings
from kcache.util import driver, text, units
from kcache.util.errors import UsageError
from kcache.util.logs import DeploymentWarnings, Warnings


class Item(NamedTuple):
    """One job to build, and the kernel spec that it came from."""

    job: Job
    spec: KernelSpec


Source = Kernel | PathLike | Journal | KernelSpec


def items(
    settings: Settings,
    find_profile: FindProfile,
    sources: Sequence[Source],
    arch: str | Sequence[str] = (),
    include: Iterable[PathLike] = (),
    deployment: DeploymentWarnings | None = None,
    artifacts: list[RecordedArtifact] | None = None,
) -> list[Item]:
    """Return an item for each distinct kernel and target in `sources`.

    `arch` overrides the sources' own targets, and `include` adds -I folders to every kernel.
    `deployment` collects the warnings that `--strict` fails on, as for a kernel that is left out.
    `artifacts` collects the recorded artifacts, which are no jobs.
    """
    cwd = os.getcwd()
    deployment = deployment or DeploymentWarnings()
    find_profile = cache(find_profile)
    # A source is read before its compiler is looked for, so a wrong input is reported first.
    from_records = partial(_from_records, find_profile, deployment, artifacts)
    specs = [spec for source in sources for spec in _specs(source, cwd, from_records, deployment)]
    folders = [text.absolute(os.fspath(folder), cwd) for folder in include]
    _warn_of_overridden_options(specs, find_profile)
    given = targets.parse(arch)
    targets_of: dict[tuple[str, ...], list[str]] = {}
    found: dict[object, Item] = {}
    skipped: Counter[str] = Counter()
    for spec in specs:
        wanted = given or _wanted_targets(spec, settings)
        if wanted not in targets_of:
            targets_of[wanted] = resolved(wanted)
        for target in targets_of[wanted]:
            if fitting := spec.target_for(target):
                job = spec.job(find_profile, fitting, folders)
                brought = (*job.generated.items(), *(job.environment or {}).items())
                key = job.request.digest, job.context._replace(versions=()), job.name, brought
                if key not in found or spec.verdict is not Verdict.UNTRIED:
                    found[key] = Item(job, spec)
            else:
                skipped[f"recorded for {spec.own_target} can't be built for {target}"] += 1
    for why, number in skipped.items():
        deployment.lacks_target(f"{units.count(number, 'kernel')} {why}; record on that GPU too")
    return list(found.values())


def with_extras(listed: Sequence[Item], find_profile: FindProfile) -> list[Item]:
    """Return `listed`, followed by the other jobs that a program would request along with them.

    Those are the unlisted jobs that make a link's inputs and, for a kernel with CuPy's defaults:
    - its link, if it is a relocatable cubin;
    - the same kernel without any include folders that kcache adds but CuPy does not (`for_files`).
    """
    found, requests = list(listed), {job.request.digest for job, _ in listed}
    for job, spec in listed:
        if spec.default_options and (more := spec.profile(find_profile).for_files):
            context = job.context._replace(search=job.context.search[: -len(more)])
            found.append(Item(job._replace(context=context), replace(spec, is_extra=True)))
        is_relocatable = job.request.emit == "cubin" and tools.of(job).needs_linking(job.request)
        if spec.default_options and is_relocatable:
            link = spec.linked(spec.profile(find_profile))
            made = link.job(find_profile, job.request.arch)
            found.append(Item(made._replace(parts=(made.parts[0]._replace(job=job),)), link))
    for job, spec in found:  # also visits the items that this loop appends
        for (_, part, _), (_, part_spec, _) in zip(job.parts, spec.parts, strict=True):
            if part.request.digest not in requests:
                requests.add(part.request.digest)
                found.append(Item(part, part_spec))
    return found


def _wanted_targets(spec: KernelSpec, settings: Settings) -> tuple[str, ...]:
    if spec.recorded_target:
        return (spec.recorded_target, *spec.arch, *settings.arch)
    overriding = settings.arch if settings.origins["arch"] == "KCACHE_ARCH" else ()
    named = overriding or spec.arch or settings.arch
    if named or not spec.default_target:
        return named or (targets.NATIVE,)
    return (spec.default_target, targets.NATIVE) if driver.gpus() else (spec.default_target,)


def _warn_of_overridden_options(specs: list[KernelSpec], find_profile: FindProfile) -> None:
    warnings = Warnings()
    for spec in (spec for spec in specs if spec.default_options):
        added = {o.partition("=")[0]: o for o in spec.profile(find_profile).options}
        for option in spec.options:
            if added.get(option.partition("=")[0], option) != option:
                warnings.once(
                    f"{spec.name}: CuPy's defaults override {option}, as in a RawModule;"
                    " --no-cupy-defaults (or cupy_defaults = false) keeps it",
                    option,
                )


_FromRecords = Callable[[list[Record], str], list[KernelSpec]]


def _from_records(
    find_profile: FindProfile,
    deployment: DeploymentWarnings,
    artifacts: list[RecordedArtifact] | None,
    records: list[Record],
    path: str,
) -> list[KernelSpec]:
    if artifacts is not None:
        artifacts += reader.artifacts(records, path, deployment)
    return reader.specs(records, path, find_profile, deployment)


def _specs(
    source: Source, cwd: str, from_records: _FromRecords, deployment: DeploymentWarnings
) -> list[KernelSpec]:
    def recorded(path: str) -> list[KernelSpec]:
        specs = from_records(records := jsonl.read(path, deployment.leave_out), path)
        if not specs and not any("artifact" in record for record in records):
            raise UsageError(f"{path} holds no kernels")
        return specs

    if isinstance(source, KernelSpec):
        return [source]
    if isinstance(source, Kernel):
        return [kernel.read(source, cwd)]
    if isinstance(source, Journal):
        return from_records(source.records(), source.path)
    path = text.absolute(os.fspath(source), cwd)
    if path.endswith((".cu", ".cuh")):
        raise UsageError(f"{source} is a source, not a manifest; use `kcache build`")
    if path.endswith(".py"):
        how = manifest.HOW_TO_RECORD.format(shlex.join(["python", os.fspath(source)]))
        raise UsageError(f"{source} is a program, so record its kernels first: {how}")
    if jsonl.is_recording(path):
        return recorded(path)
    path = manifest.find(path) if os.path.isdir(path) else path
    listed, arch = manifest.read(path), manifest.default_targets(path)
    specs = (spec for each in manifest.recordings(path) for spec in recorded(each))
    return listed + [replace(spec, arch=arch) for spec in specs]


def resolved(given: Iterable[str]) -> list[str]:
    """Return the targets, with each visible GPU's in place of `native`. Raise if there is none."""
    return [x for word in given for x in (_of_the_gpus() if word == targets.NATIVE else [word])]


def _of_the_gpus() -> list[str]:
    if not (gpus := driver.gpus()):
        raise UsageError("no GPU here to take a target from; name one, as in --arch sm_80,sm_90")
    return [f"sm_{gpu.capability}" for gpu in gpus]
