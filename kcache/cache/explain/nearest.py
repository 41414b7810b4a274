"""Explain a miss by comparing the job with the nearest of its relatives."""

from contextlib import suppress
from dataclasses import replace

from kcache.cache.explain import causes, comparison, details, rejections, relatives
from kcache.cache.explain.relatives import Relative
from kcache.cache.lookup import Stores
from kcache.model.reasons import Change, Miss, Reason
from kcache.model.request import Job, Request
from kcache.util.errors import DamagedError

_EQUALLY_NEAR = 24  # how many builds with equally near requests have their headers compared


def explain_miss(stores: Stores, job: Job, diffs: bool = False) -> Miss:
    """Return why the job has no fresh entry: a damaged entry, changed inputs, or a new kernel.

    With `diffs`, the changes include unified diffs of the source and headers.
    """
    for store in stores:
        if rejection := rejections.examine(stores, store, job):
            return rejection
    found = relatives.of(stores, job)
    if job.request.framework:
        return details.explain(found, job)
    same_source = [r for r in found if r.request.source == job.request.source]
    timed = same_source or (found if job.context.file else ())
    seconds = next((r.entry.built.seconds for r in timed), 0)
    if not (nearest := _nearest(stores, found, job, diffs)):
        packages = (each.name for each in job.context.versions if each.kind == "package")
        then = [v for name in packages for x in stores for v in relatives.known_versions(x, name)]
        cause = causes.of_upgrades(causes.upgrades(then, job.context.versions))
        return Miss(Reason.NEW, Reason.NEW.value, seconds, cause)
    relative, changes = nearest
    built = sorted({r.request.arch for r in same_source})
    if changes[0].kind is Reason.TARGET and built and job.request.arch not in built:
        changes[0] = changes[0]._replace(change=f"is not built, only {', '.join(built)}")
    miss = causes.classify(job, relative.request.source, relative.versions, changes)
    layer = _layer_mismatch([r for r in same_source if r.store.is_layer], job)
    return miss._replace(seconds=seconds, nearest=relative.entry.key, layer=layer)


def _layer_mismatch(in_layers: list[Relative], job: Job) -> str:
    """Return a warning if the layers have the job's kernel only for other GPUs or compilers."""
    request, compiler = job.request, job.compiler
    found = [r for r in in_layers if replace(r.request, arch=request.arch) == request]
    for_this_gpu = [r for r in found if r.request.arch == request.arch]
    if not found or any(compiler.matches(compiler.tool, r.entry.compiler) for r in for_this_gpu):
        return ""
    theirs, ours = [], []
    if not for_this_gpu:
        theirs.append(f"for {', '.join(sorted({r.request.arch for r in found}))}")
        ours.append(f"for {request.arch}")
    nearest = (for_this_gpu or found)[0]
    if not compiler.matches(compiler.tool, nearest.entry.compiler):
        theirs.append(f"from {nearest.entry.compiler}")
        ours.append(f"from {compiler.identity}")
    has, needs = " ".join(theirs), " ".join(ours)
    return f"the layer {nearest.store.root} has {job.name} {has}, but it is needed {needs}"


def _nearest(
    stores: Stores, alike: list[Relative], job: Job, diffs: bool
) -> tuple[Relative, list[Change]] | None:
    """Return the relative that is most like the job, and how the job differs from it.

    The nearest request wins, then the fewest changes, then the first in `alike`. Return None if
    no relative with the nearest request is readable and differs from the job.
    """
    distances = [_distance(relative.request, job) for relative in alike]
    least = min(distances, default=None)
    found = []
    for relative in [r for r, d in zip(alike, distances, strict=True) if d == least]:
        with suppress(OSError, DamagedError):
            if changes := comparison.changes(relative.entry, job, stores.checker, diffs):
                found.append((relative, changes))
        if len(found) == _EQUALLY_NEAR or (found and len(found[-1][1]) == 1):
            break
    return min(found, key=lambda pair: len(pair[1]), default=None)


def _distance(old: Request, job: Job) -> tuple[int, ...]:
    """Return a sort key for how far an earlier request is from the job's."""
    kinds = [change.kind for change in comparison.request_changes(old, job)]
    other_target = Reason.TARGET in kinds
    words = causes.differing_words(old.source, job.request.source).total()
    # A file has one text at a time, so the same target matters most. For a string it matters
    # least, since a source that was built for another GPU is still in use.
    return bool(job.context.file) and other_target, len(kinds) - other_target, words, other_target
