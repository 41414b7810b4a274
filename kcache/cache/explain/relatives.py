"""Fetch the stored entries that resemble a job, and so may be earlier builds of its kernel."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from kcache.cache.lookup import Stores
from kcache.model.entry import Entry
from kcache.model.request import TRITON, IncludeContext, Job, Request, SourceVersion
from kcache.store.files import Store
from kcache.store.index import Index, Row, context_with_name, equal, named, starting
from kcache.util.errors import DamagedError

_RELATIVES = 48  # how many earlier builds one query of the index returns
_TRITON_RELATIVES = 2


class Relative(NamedTuple):
    """An entry that resembles a job. Its files have not been read."""

    store: Store
    entry: Entry
    request: Request
    versions: tuple[SourceVersion, ...]  # of its packages and source file, at its last use


def of(stores: Stores, job: Job) -> list[Relative]:
    """Return the entries of the job's own request, or if there are none, those of similar ones."""
    heads = ((x, entry) for x in stores for entry in x.heads(x.candidates(job.request.digest)))
    own = [Relative(x, entry, job.request, entry.built.context.versions) for x, entry in heads]
    return own or [relative for store in stores for relative in _similar(store, job)]


def _similar(store: Store, job: Job) -> Iterator[Relative]:
    with Index(store, read_only=True) as index:
        rows = {row.address: row for row in _related_rows(index, job)}
    for address, row in rows.items():
        with suppress(OSError, DamagedError):
            if entry := next(store.heads([address]), None):
                versions = (row.context or IncludeContext()).versions
                relative = Relative(store, entry, entry.inputs.request, versions)
                if _sort_of(relative.request, entry.details) == _sort_of(job.request, job.details):
                    yield relative


def _sort_of(request: Request, details: Mapping[str, str]) -> object:
    """Return what relatives must share. A link has its kernel's name, but is no variant of it."""
    return request.framework, details.get("function"), bool(request.binaries)


def _related_rows(index: Index, job: Job) -> list[Row]:
    """Return index rows of builds with the job's source, or its file (for a string, its name).

    For a generated kernel, use only the first of these that finds any: the same source, the same
    name, or the same name apart from its type and shape suffix.
    """
    if job.request.framework:
        where = equal("name", job.name) & equal("emit", job.request.emit)
        return [*index.rows(where & equal("defines", job.defines), "built", True, _RELATIVES)]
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
def known_versions(store: Store, package: str) -> list[SourceVersion]:
    """Return the package's commonest version among recently used entries, then its latest build's.

    The list is empty if no entry names the package. Either version alone would soon be the new one
    after an upgrade: the first through hits, the second through the first miss.
    """
    with Index(store, read_only=True) as index:
        rows = list(index.rows(context_with_name(f"/{package}"), "used", True, _RELATIVES))
    versions = (each for row in rows if row.context for each in row.context.versions)
    used = Counter(each for each in versions if each.name == package)
    known = [version for version, _ in used.most_common(1)]
    for latest in store.heads(row.address for row in sorted(rows, key=lambda x: x.built)[-1:]):
        known += [each for each in latest.built.context.versions if each.name == package]
    return known
