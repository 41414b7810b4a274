"""From what `warm` is given to its jobs."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from kcache.engine.engine import Pipeline
from kcache.inputs import kernel, manifest, recording
from kcache.inputs.kernel import Kernel, PathLike, Recipe
from kcache.model import targets
from kcache.model.request import Job
from kcache.support import driver, text, units
from kcache.support.errors import UsageError
from kcache.tools.nvrtc import options

log = logging.getLogger("kcache")


def jobs(
    pipeline: Pipeline,
    sources: Sequence[Kernel | PathLike],
    arch: str | Sequence[str],
    include: Iterable[PathLike],
) -> list[Job]:
    cwd, settings = os.getcwd(), pipeline.settings
    recipes = [recipe for source in sources for recipe in _recipes(pipeline, source, cwd)]
    pipeline.notice_upgrade()
    folders = [text.absolute(os.fspath(folder), cwd) for folder in include]
    toolchain = pipeline.toolchain
    overriding = targets.parse(arch) or (
        settings.arch if settings.origins["arch"] == "KCACHE_ARCH" else ()
    )
    targets_of: dict[tuple[str, ...], list[str]] = {}
    found = {}
    overridden: dict[str, str] = {}  # the first kernel that asked for each option
    skipped: Counter[tuple[str, str]] = Counter()
    for recipe in recipes:
        wanted = overriding or recipe.arch or settings.arch or (targets.NATIVE,)
        if wanted not in targets_of:
            targets_of[wanted] = [target for word in wanted for target in resolved(word)]
        for target in targets_of[wanted]:
            if not (fitting := recipe.target_for(target)):
                skipped[recipe.own_target, target] += 1
                continue
            job = recipe.job(toolchain, fitting, folders)
            found[job.request.digest, job.site, job.name] = job
            for lost in set(recipe.options) - {*job.request.options, options.LTO}:
                overridden.setdefault(lost, recipe.name)
    for option, name in overridden.items():
        log.warning(
            "%s: CuPy's defaults override %s, as in a RawModule; --no-cupy-defaults"
            " (or cupy_defaults = false) keeps it",
            name,
            option,
        )
    for (own, target), number in skipped.items():
        log.warning(
            "%s recorded for %s can't be built for %s; record on that GPU too",
            units.count(number, "kernel"),
            own,
            target,
        )
    return list(found.values())


def _recipes(pipeline: Pipeline, source: Kernel | PathLike, cwd: str) -> list[Recipe]:
    if isinstance(source, Kernel):
        return [kernel.read(source, cwd)]
    path = text.absolute(os.fspath(source), cwd)
    if path.endswith((".cu", ".cuh")):
        raise UsageError(f"{source} is a source, not a manifest; use `kcache build`")
    if not recording.is_recording(path):
        return manifest.read(manifest.find(path) if os.path.isdir(path) else path)
    recipes, versions = recording.read(path)
    if other := sorted(versions - {installed := pipeline.toolchain.cupy}):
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
