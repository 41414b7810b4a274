"""From what `warm` is given to its jobs."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from kcache.inputs import kernel, manifest, recording
from kcache.inputs.kernel import Kernel, PathLike, Recipe
from kcache.inputs.settings import Settings
from kcache.model import targets
from kcache.model.client import Profile
from kcache.model.reasons import Verdict
from kcache.model.request import Job
from kcache.support import driver, text, units
from kcache.support.errors import UsageError
from kcache.support.logs import Warnings

log = logging.getLogger("kcache")


class Item(NamedTuple):
    """One build that is wanted, and what its source said of it."""

    job: Job
    recipe: Recipe


def items(
    settings: Settings,
    find_profile: Callable[[str], Profile],
    sources: Sequence[Kernel | PathLike],
    arch: str | Sequence[str] = (),
    include: Iterable[PathLike] = (),
) -> list[Item]:
    """Profiles are looked for last, so that a wrong input is named even with no compiler."""
    cwd = os.getcwd()
    recipes = [recipe for source in sources for recipe in _recipes(source, cwd, find_profile)]
    folders = [text.absolute(os.fspath(folder), cwd) for folder in include]
    profiles = {tool: find_profile(tool) for tool in {recipe.tool for recipe in recipes}}
    _warn_of_overridden_options(recipes, profiles)
    overriding = targets.parse(arch) or (
        settings.arch if settings.origins["arch"] == "KCACHE_ARCH" else ()
    )
    targets_of: dict[tuple[str, ...], list[str]] = {}
    found: dict[object, Item] = {}
    skipped: Counter[str] = Counter()
    for recipe in recipes:
        wanted = overriding or recipe.arch or settings.arch or (targets.NATIVE,)
        if wanted not in targets_of:
            targets_of[wanted] = [target for word in wanted for target in resolved(word)]
        for target in targets_of[wanted]:
            if fitting := recipe.target_for(target):
                job = recipe.job(profiles[recipe.tool], fitting, folders)
                key = job.request.digest, job.site, job.name
                if key not in found or recipe.verdict is Verdict.REFUSED:
                    found[key] = Item(job, recipe)
            else:
                skipped[f"recorded for {recipe.own_target} can't be built for {target}"] += 1
    for why, number in skipped.items():
        log.warning("%s %s; record on that GPU too", units.count(number, "kernel"), why)
    return list(found.values())


def _warn_of_overridden_options(recipes: list[Recipe], profiles: dict[str, Profile]) -> None:
    warnings = Warnings()
    for recipe in recipes:
        added = {option.partition("=")[0]: option for option in profiles[recipe.tool].options}
        for option in recipe.options if recipe.default_options else ():
            if added.get(option.partition("=")[0], option) != option:
                warnings.once(
                    f"{recipe.name}: CuPy's defaults override {option}, as in a RawModule;"
                    " --no-cupy-defaults (or cupy_defaults = false) keeps it",
                    option,
                )


def _recipes(
    source: Kernel | PathLike, cwd: str, find_profile: Callable[[str], Profile]
) -> list[Recipe]:
    if isinstance(source, Kernel):
        return [kernel.read(source, cwd)]
    path = text.absolute(os.fspath(source), cwd)
    if path.endswith((".cu", ".cuh")):
        raise UsageError(f"{source} is a source, not a manifest; use `kcache build`")
    if not recording.is_recording(path):
        return manifest.read(manifest.find(path) if os.path.isdir(path) else path)
    recipes, versions = recording.read(path)
    if other := sorted(versions - {installed := find_profile(kernel.DEFAULT_TOOL).version}):
        log.warning(
            "%s was recorded with CuPy %s, but this is %s; record it again with the deployed one",
            source,
            ", ".join(other),
            f"CuPy {installed}" if installed else "an environment with no CuPy",
        )
    return recipes


def resolved(target: str) -> Iterator[str]:
    if target != targets.NATIVE:
        yield target
        return
    if not (gpus := driver.gpus()):
        raise UsageError("no GPU here to take a target from; name one, as in --arch sm_80,sm_90")
    yield from (f"sm_{gpu.capability}" for gpu in gpus)
