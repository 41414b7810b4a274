"""Predict the jobs that a program will request soon, from its recordings and its last miss."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from kcache import tools
from kcache.cache.lookup import Stores
from kcache.inputs import manifest
from kcache.inputs.recording import jsonl, reader, schema
from kcache.ipc.messages import SpeculationContext
from kcache.model import targets
from kcache.model.entry import Entry
from kcache.model.request import IncludeContext, Job, Request
from kcache.store import pins
from kcache.store.files import Store
from kcache.store.index import Index, Row, equal
from kcache.util.errors import DamagedError, KcacheError, UntrustedError
from kcache.util.logs import DeploymentWarnings

_SAME_RUN_SECONDS = 3600
_MOST_REMEMBERED = 2000
_MOST_EARLIER_BUILDS = 16  # how many entries with the same source are tried


def from_recordings(speculation: SpeculationContext, cwd: str, target: str) -> Iterator[Job]:
    """Yield the jobs for the GPU `target` in the program's recordings, if their compiler is known.

    The recordings are `speculation.recordings`, or else those of the manifest in or above `cwd`.
    If `target` is empty, a record that says what it was made for is built for that.
    """
    paths = speculation.recordings
    with suppress(KcacheError):
        paths = paths or (manifest.recordings(manifest.find(cwd)) if cwd else ())
    for path in paths:
        with suppress(KcacheError):  # reporting a bad recording is left to `warm`
            lines = schema.in_program_order(jsonl.read(path))
            for spec in reader.specs(lines, path, speculation.profile, DeploymentWarnings()):
                wanted = f"sm_{targets.number(target)}" if target else spec.default_target
                if fitting := wanted and spec.target_for(wanted):
                    job = spec.job(speculation.profile, fitting)
                    if _can_be_built(job):
                        yield job


def _can_be_built(job: Job) -> bool:
    return not job.compiler.missing and all(_can_be_built(part.job) for part in job.parts)


def from_history(stores: Stores, missed: Job, program: str) -> list[Job]:
    """Return the jobs that were requested along with an earlier build of the missed kernel.

    They come from the history of `program` (its id in the usage log), or else from another
    program's, or else from a pin, since a release brings no history. That build may have had
    another target, compiler or headers, so the jobs are adapted to the missed one.
    """
    for store in stores:
        with Index(store, read_only=True) as index:
            same_source = equal("source", missed.request.source_digest)
            for row in list(index.rows(same_source, "used", True, _MOST_EARLIER_BUILDS)):
                earlier = _entry(stores, store, row)
                if not (earlier and _is_earlier_build(stores, earlier, missed)):
                    continue
                rows = index.requested_with(row.key, program, _SAME_RUN_SECONDS, _MOST_REMEMBERED)
                if rows := rows or _pinned_with(store, index, row.key):
                    then = (earlier.inputs.request, row.context or earlier.built.context)
                    found = ((_entry(stores, store, each), each.context) for each in rows)
                    jobs = (_adapted(old, context, *then, missed) for old, context in found if old)
                    return list(filter(None, jobs))
    return []


def _pinned_with(store: Store, index: Index, key: str) -> list[Row]:
    """Return the rows of the smallest pin that has `key`, in the order in which they were built."""
    with suppress(OSError):
        holding = (pin.keys for pin in pins.read_all(store).values() if key in pin.keys)
        keys = sorted(min(holding, key=len, default=()))[:_MOST_REMEMBERED]
        return sorted(index.with_keys(keys), key=lambda row: row.built)
    return []


def _is_earlier_build(stores: Stores, entry: Entry, missed: Job) -> bool:
    """Return whether the entry is the missed kernel, but stale or for another target or output.

    A fresh entry does not count, since it was built just now for this miss.
    """
    if entry.request_digest == missed.request.digest:
        return not stores.match(entry, missed)
    return _retargeted(entry.inputs.request, missed.request) == missed.request


def _entry(stores: Stores, store: Store, row: Row) -> Entry | None:
    with suppress(OSError, DamagedError, UntrustedError):
        if (entry := stores.read(store, row.address)) and entry.inputs:
            return entry
    return None


def _retargeted(request: Request, like: Request) -> Request:
    return replace(request, arch=like.arch, emit=like.emit)


def _adapted(
    entry: Entry,
    context: IncludeContext | None,
    earlier: Request,
    earlier_context: IncludeContext,
    missed: Job,
) -> Job | None:
    """Return the entry's job, moved to the target, compiler and include folders of `missed`.

    `context` is the entry's at its last use, if known. `earlier` and `earlier_context` are from the
    missed kernel's earlier build, and show what has changed since. Return None for a compile error,
    or a job that can't be adapted.
    """
    request, context = entry.inputs.request, context or entry.built.context
    is_same_tool = entry.tool == missed.compiler.tool and context.library == missed.context.library
    if entry.failed or not is_same_tool:
        return None
    is_for_another_gpu = request.binaries and earlier.arch != missed.request.arch
    if is_for_another_gpu or not all(map(tools.of(missed).is_recordable, request.options)):
        return None
    if (request.arch, request.emit) == (earlier.arch, earlier.emit):
        request = _retargeted(request, missed.request)
    elif arch := targets.retargeted(request.arch, missed.request.arch):
        request = replace(request, arch=arch)
    else:
        return None
    if not request.paths and len(earlier_context.search) == len(missed.context.search):
        moves = dict(zip(earlier_context.search, missed.context.search, strict=True))
        context = context.with_folders(moves)
    packages = {each.name: each for each in missed.context.versions if each.kind == "package"}
    versions = tuple(packages.get(each.name, each) for each in context.versions)
    context = context._replace(versions=versions)
    return Job(
        request, context, entry.name, missed.compiler, missed.hints, seconds=entry.built.seconds
    )


def pch_seeds(missed: Job, modules: tuple[str, ...]) -> Iterator[Job]:
    """Yield jobs that only include slow headers, so that compiling them leaves a PCH behind.

    The client's hints list the headers by Python module; `modules` are those that the program has
    imported.
    """
    for module, source, options in missed.hints.pch_seeds:
        if module in modules:
            parsed = tools.of(missed).parse([*missed.request.options, *options])
            request = replace(missed.request, source=source, options=parsed.options)
            yield missed._replace(request=replace(request, name_expressions=()), name="headers")
