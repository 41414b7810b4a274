"""Explain a miss by finding the nearest stored entry and comparing the job with it."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, Self

from kcache.cache.explain import causes, comparison, rejections
from kcache.cache.lookup import Stores
from kcache.model.entry import Entry
from kcache.model.reasons import Change, Miss, Reason
from kcache.model.request import TRITON, IncludeContext, Job, Request, SourceVersion
from kcache.store.files import Address, Store
from kcache.store.index import Index, Row, context_with_name, equal, named, starting
from kcache.util.errors import DamagedError

_RELATIVES = 48  # how many earlier builds one query of the index returns
_TRITON_RELATIVES = 2
_EQUALLY_NEAR = 24  # how many builds with equally near requests have their headers compared


class _Relative(NamedTuple):
    """A stored entry that resembles a job, and so may be an earlier build of the same kernel."""

    store: Store
    address: Address
    request: Request
    seconds: float  # its compile time
    versions: tuple[SourceVersion, ...]  # of its packages and source file
    compiler: str

    @classmethod
    def of(cls, store: Store, entry: Entry, request: Request, context: IncludeContext) -> Self:
        seconds = entry.built.seconds
        return cls(store, Address.of(entry), request, seconds, context.versions, entry.compiler)


def explain_miss(stores: Stores, job: Job, diffs: bool = False) -> Miss:
    """Return why the job has no fresh entry: a damaged entry, changed inputs, or a new kernel.

    With `diffs`, the changes include unified diffs of the source and headers.
    """
    own: list[_Relative] = []
    for store in stores:
        entries, rejection = rejections.examine(stores, store, job.request.digest)
        if rejection:
            return rejection
        own += (_Relative.of(store, each, job.request, each.built.context) for each in entries)
    relatives = own or [relative for store in stores for relative in _relatives(store, job)]
    # A link has the name of its kernel, but is no variant of it.
    relatives = [r for r in relatives if bool(r.request.binaries) == bool(job.request.binaries)]
    same_source = [r for r in relatives if r.request.source == job.request.source]
    seconds = next((r.seconds for r in same_source or (relatives if job.context.file else ())), 0)
    if not (nearest := _nearest(stores, relatives, job, diffs)):
        packages = (each.name for each in job.context.versions if each.kind == "package")
        then = [v for name in packages for store in stores for v in _known_versions(store, name)]
        cause = causes.of_upgrades(causes.upgrades(then, job.context.versions))
        return Miss(Reason.NEW, Reason.NEW.value, seconds, cause)
    relative, changes = nearest
    built = sorted({r.request.arch for r in same_source})
    if changes[0].kind is Reason.TARGET and built and job.request.arch not in built:
        changes[0] = changes[0]._replace(change=f"is not built, only {', '.join(built)}")
    miss = causes.classify(job, relative.request.source, relative.versions, changes)
    layer = _layer_mismatch([r for r in same_source if r.store.is_layer], job)
    return miss._replace(seconds=seconds, nearest=relative.address.key, layer=layer)


def _layer_mismatch(in_layers: list[_Relative], job: Job) -> str:
    """Return a warning if the layers have the job's kernel only for other GPUs or compilers."""
    request, compiler = job.request, job.compiler
    found = [r for r in in_layers if replace(r.request, arch=request.arch) == request]
    for_this_gpu = [r for r in found if r.request.arch == request.arch]
    if not found or any(compiler.matches(compiler.tool, r.compiler) for r in for_this_gpu):
        return ""
    theirs, ours = [], []
    if not for_this_gpu:
        theirs.append(f"for {', '.join(sorted({r.request.arch for r in found}))}")
        ours.append(f"for {request.arch}")
    nearest = (for_this_gpu or found)[0]
    if not compiler.matches(compiler.tool, nearest.compiler):
        theirs.append(f"from {nearest.compiler}")
        ours.append(f"from {compiler.identity}")
    has, needs = " ".join(theirs), " ".join(ours)
    return f"the layer {nearest.store.root} has {job.name} {has}, but it is needed {needs}"


def _relatives(store: Store, job: Job) -> Iterator[_Relative]:
    with Index(store, read_only=True) as index:
        rows = {row.address: row for row in _related_rows(index, job)}
    for address, row in rows.items():
        with suppress(OSError, DamagedError):
            if entry := store.read(address):
                context = row.context or IncludeContext()
                yield _Relative.of(store, entry, entry.inputs.request, context)


def _related_rows(index: Index, job: Job) -> list[Row]:
    """Return index rows of builds with the job's source, or its file (for a string, its name).

    For a generated kernel, use only the first of these that finds any: the same source, the same
    name, or the same name apart from its type and shape suffix.
    """
    rows = [*index.rows(equal("source", job.request.source_digest), "built", True, _RELATIVES)]
    if job.compiler.tool == TRITON:
        return _of_the_same_function(index, job, rows)
    if rows and job.is_generated:
        return rows
    kernel = job.name.partition("@")[0] if job.is_generated else job.name
    same_place = equal("file", job.context.file) if job.context.file else named(kernel)
    same_target = equal("arch", job.request.arch)
    rows += index.rows(same_place & same_target, "built", True, _RELATIVES)
    rows = rows or [*index.rows(same_place, "built", True, _RELATIVES)]
    if not rows and job.is_generated:
        family = re.sub(job.hints.variant_suffix, "", kernel)
        alike = index.rows(starting("name", family), "name", False, 8 * _RELATIVES)
        rows = [r for r in alike if re.sub(f"{job.hints.variant_suffix}|@.*", "", r.name) == family]
    return rows[: 2 * _RELATIVES]


def _of_the_same_function(index: Index, job: Job, same_source: list[Row]) -> list[Row]:
    """Return a few rows of a Triton kernel: with the same IR if there are any, or else its newest.

    A tuned kernel has hundreds of large entries, and comparing with all would outlast the compile.
    """

    def file_name(context: IncludeContext | None) -> list[str]:
        return [os.path.basename(path) for path in context.files[:1]] if context else []

    rows = same_source or index.rows(equal("name", job.name), "built", True, _RELATIVES)
    ours = [row for row in rows if same_source or file_name(row.context) == file_name(job.context)]
    return sorted(ours, key=lambda row: row.arch != job.request.arch)[:_TRITON_RELATIVES]


@lru_cache(64)  # keeps the answer from before this process built any of the package's kernels
def _known_versions(store: Store, package: str) -> list[SourceVersion]:
    """Return the package's commonest version among recently used entries, then its latest build's.

    The list is empty if no entry names the package. Either version alone would soon be the new one
    after an upgrade: the first through hits, the second through the first miss.
    """
    with Index(store, read_only=True) as index:
        rows = list(index.rows(context_with_name(f"/{package}"), "used", True, _RELATIVES))
    versions = (each for row in rows if row.context for each in row.context.versions)
    used = Counter(each for each in versions if each.name == package)
    known = [version for version, _ in used.most_common(1)]
    with suppress(OSError, DamagedError):
        if rows and (latest := store.read(max(rows, key=lambda row: row.built).address)):
            known += [each for each in latest.built.context.versions if each.name == package]
    return known


def _nearest(
    stores: Stores, relatives: list[_Relative], job: Job, diffs: bool
) -> tuple[_Relative, list[Change]] | None:
    """Return the relative that is most like the job, and how the job differs from it.

    The nearest request wins, then the fewest changes, then the first in `relatives`. Return None if
    no relative with the nearest request is readable and differs from the job.
    """
    distances = [_distance(relative.request, job) for relative in relatives]
    least = min(distances, default=None)
    found = []
    for relative in [r for r, d in zip(relatives, distances, strict=True) if d == least]:
        with suppress(OSError, DamagedError):
            entry = relative.store.read(relative.address)
            if entry and (changes := comparison.changes(entry, job, stores.checker, diffs)):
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
