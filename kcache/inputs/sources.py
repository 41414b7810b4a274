"""From what `warm` is given to its jobs."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from kcache.inputs import kernel, manifest
from kcache.inputs.kernel import Kernel, PathLike, Recipe
from kcache.inputs.recording import reader, records
from kcache.inputs.recording.journal import Journal
from kcache.model import targets
from kcache.model.client import FindProfile
from kcache.model.reasons import Verdict
from kcache.model.request import Job
from kcache.settings import Settings
from kcache.tools import tool
from kcache.util import driver, text, units
from kcache.util.errors import UsageError
from kcache.util.logs import Gaps, Warnings


class Item(NamedTuple):
    """One build that is wanted, and what its source said of it."""

    job: Job
    recipe: Recipe


Source = Kernel | PathLike | Journal | Recipe


def items(
    settings: Settings,
    find_profile: FindProfile,
    sources: Sequence[Source],
    arch: str | Sequence[str] = (),
    include: Iterable[PathLike] = (),
    gaps: Gaps | None = None,
) -> list[Item]:
    """Profiles are looked for last, so that a wrong input is named even with no compiler."""
    cwd, gaps, find_profile = os.getcwd(), gaps or Gaps(), cache(find_profile)
    recipes = [recipe for s in sources for recipe in _recipes(s, cwd, find_profile, gaps)]
    folders = [text.absolute(os.fspath(folder), cwd) for folder in include]
    _warn_of_overridden_options(recipes, find_profile)
    given = targets.parse(arch)
    targets_of: dict[tuple[str, ...], list[str]] = {}
    found: dict[object, Item] = {}
    skipped: Counter[str] = Counter()
    for recipe in recipes:
        wanted = given or _wanted_targets(recipe, settings)
        if wanted not in targets_of:
            targets_of[wanted] = [target for word in wanted for target in resolved(word)]
        for target in targets_of[wanted]:
            if fitting := recipe.target_for(target):
                job = recipe.job(find_profile, fitting, folders)
                key = job.request.digest, job.site._replace(stamps=()), job.name
                if key not in found or recipe.verdict is not Verdict.UNTRIED:
                    found[key] = Item(job, recipe)
            else:
                skipped[f"recorded for {recipe.own_target} can't be built for {target}"] += 1
    for why, number in skipped.items():
        gaps.warn(f"{units.count(number, 'kernel')} {why}; record on that GPU too")
    return list(found.values())


def with_extras(listed: Sequence[Item], find_profile: FindProfile) -> list[Item]:
    """Add what else a program would ask for: their links, and any part of a link that is missing.

    Where files get more folders than CuPy gives a program, each is also built without those.
    """
    found, requests = list(listed), {job.request.digest for job, _ in listed}
    for job, recipe in listed:
        if recipe.default_options and (more := recipe.profile(find_profile).for_files):
            site = job.site._replace(search=job.site.search[: -len(more)])
            found.append(Item(job._replace(site=site), replace(recipe, is_extra=True)))
        is_relocatable = job.request.emit == "cubin" and tool.of(job).needs_linking(job.request)
        if recipe.default_options and is_relocatable:
            link = recipe.linked(recipe.profile(find_profile))
            made = link.job(find_profile, job.request.arch)
            found.append(Item(made._replace(parts=(made.parts[0]._replace(job=job),)), link))
    for job, recipe in found:  # which grows as it goes
        for (_, part, _), (_, part_recipe, _) in zip(job.parts, recipe.parts, strict=True):
            if part.request.digest not in requests:
                requests.add(part.request.digest)
                found.append(Item(part, part_recipe))
    return found


def _wanted_targets(recipe: Recipe, settings: Settings) -> tuple[str, ...]:
    if recipe.asked_for:
        return (recipe.asked_for, *recipe.arch, *settings.arch)
    overriding = settings.arch if settings.origins["arch"] == "KCACHE_ARCH" else ()
    return overriding or recipe.arch or settings.arch or (targets.NATIVE,)


def _warn_of_overridden_options(recipes: list[Recipe], find_profile: FindProfile) -> None:
    warnings = Warnings()
    for recipe in (recipe for recipe in recipes if recipe.default_options):
        added = {o.partition("=")[0]: o for o in recipe.profile(find_profile).options}
        for option in recipe.options:
            if added.get(option.partition("=")[0], option) != option:
                warnings.once(
                    f"{recipe.name}: CuPy's defaults override {option}, as in a RawModule;"
                    " --no-cupy-defaults (or cupy_defaults = false) keeps it",
                    option,
                )


def _recipes(source: Source, cwd: str, find_profile: FindProfile, gaps: Gaps) -> list[Recipe]:
    if isinstance(source, Recipe):
        return [source]
    if isinstance(source, Kernel):
        return [kernel.read(source, cwd)]
    if isinstance(source, Journal):
        return reader.recipes(source.lines(), source.path, find_profile, gaps)
    path = text.absolute(os.fspath(source), cwd)
    if path.endswith((".cu", ".cuh")):
        raise UsageError(f"{source} is a source, not a manifest; use `kcache build`")
    if records.is_recording(path):
        return _recorded(path, find_profile, gaps)
    path = manifest.find(path) if os.path.isdir(path) else path
    listed, arch = manifest.read(path), manifest.default_targets(path)
    recorded = (_recorded(each, find_profile, gaps) for each in manifest.recordings(path))
    return listed + [replace(recipe, arch=arch) for recipes in recorded for recipe in recipes]


def _recorded(path: str, find_profile: FindProfile, gaps: Gaps) -> list[Recipe]:
    if recipes := reader.recipes(records.read(path, gaps.warn), path, find_profile, gaps):
        return recipes
    raise UsageError(f"{path} holds no kernels")


def resolved(target: str) -> Iterator[str]:
    if target != targets.NATIVE:
        yield target
        return
    if not (gpus := driver.gpus()):
        raise UsageError("no GPU here to take a target from; name one, as in --arch sm_80,sm_90")
    yield from (f"sm_{gpu.capability}" for gpu in gpus)
