"""What a program will soon ask for, going by what it has just missed."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from kcache.cache.lookup import Stores
from kcache.inputs import manifest
from kcache.inputs.recording import reader, records
from kcache.ipc.messages import Outlook
from kcache.model import targets
from kcache.model.entry import Entry
from kcache.model.request import Job, Request, Site
from kcache.store.files import Store
from kcache.store.index import Index, Row, equal
from kcache.tools import tool
from kcache.util.errors import DamagedError, KcacheError
from kcache.util.logs import Gaps

_SAME_RUN_SECONDS = 3600
_MOST_REMEMBERED = 2000
_MOST_TWINS = 16  # the entries of one source that are tried


def recorded(outlook: Outlook, cwd: str, target: str) -> Iterator[Job]:
    """From the recordings that were named, or else those of the nearest manifest."""
    paths = outlook.recordings
    with suppress(KcacheError):
        paths = paths or (manifest.recordings(manifest.find(cwd)) if cwd else ())
    for path in paths:
        with suppress(KcacheError):  # `warm` is the one to say what is wrong with it
            lines = records.read(path)
            for recipe in reader.recipes(lines, path, outlook.profile, Gaps()):
                if fitting := recipe.target_for(f"sm_{targets.number(target)}"):
                    yield from filter(_can_be_built, [recipe.job(outlook.profile, fitting)])


def _can_be_built(job: Job) -> bool:
    return not job.compiler.missing and all(_can_be_built(part.job) for part in job.parts)


def remembered(stores: Stores, missed: Job, program: str) -> list[Job]:
    """If the same kernel was built before, in other circumstances, the rest of its program's."""
    for store in stores:
        with Index(store, as_is=True) as index:
            same_source = equal("source", missed.request.source_digest)
            for row in list(index.rows(same_source, "used", True, _MOST_TWINS)):
                if not ((twin := _entry(store, row)) and _is_twin(stores, twin, missed)):
                    continue
                if rows := index.asked_with(row.key, program, _SAME_RUN_SECONDS, _MOST_REMEMBERED):
                    then = (twin.inputs.request, row.site or twin.built.site)
                    found = ((_entry(store, each), each.site) for each in rows)
                    jobs = (_likewise(entry, site, *then, missed) for entry, site in found if entry)
                    return list(filter(None, jobs))
    return []


def _is_twin(stores: Stores, entry: Entry, missed: Job) -> bool:
    """It is the same kernel, but not the entry that has been built for the miss meanwhile."""
    if entry.request_digest == missed.request.digest:
        return not stores.match(entry, missed)
    return _retargeted(entry.inputs.request, missed.request) == missed.request


def _entry(store: Store, row: Row) -> Entry | None:
    with suppress(OSError, DamagedError):
        if (entry := store.read(row.address)) and entry.inputs:
            return entry
    return None


def _retargeted(request: Request, like: Request) -> Request:
    return replace(request, arch=like.arch, emit=like.emit)


def _likewise(
    entry: Entry, site: Site | None, twin: Request, twins_site: Site, missed: Job
) -> Job | None:
    """The entry's job, changed as its twin has changed into the one that was missed."""
    request, site = entry.inputs.request, site or entry.built.site
    if (entry.tool, site.library) != (missed.compiler.tool, missed.site.library) or entry.refused:
        return None
    is_for_another_gpu = request.binaries and twin.arch != missed.request.arch
    if is_for_another_gpu or not all(map(tool.of(missed).is_recordable, request.options)):
        return None
    if (request.arch, request.emit) == (twin.arch, twin.emit):
        request = _retargeted(request, missed.request)
    elif arch := targets.moved(request.arch, missed.request.arch):
        request = replace(request, arch=arch)
    else:
        return None
    if not request.paths and len(twins_site.search) == len(missed.site.search):
        site = site.with_folders(dict(zip(twins_site.search, missed.site.search, strict=True)))
    versions = {stamp.name: stamp for stamp in missed.site.stamps if stamp.kind == "package"}
    site = site._replace(stamps=tuple(versions.get(stamp.name, stamp) for stamp in site.stamps))
    return Job(request, site, entry.name, missed.compiler, missed.hints)


def sequels(missed: Job) -> Iterator[Job]:
    """What its client always asks for next, such as the second pass of a reduction."""
    request = missed.request
    for mark, option, next_option, word, next_word in missed.hints.sequels:
        if missed.is_generated and option in request.options and mark in request.source:
            given = (next_option if each == option else each for each in request.options)
            source = request.source.replace(word, next_word)
            sequel = replace(request, source=source, options=tool.of(missed).parse(given).options)
            yield missed._replace(request=sequel, name=missed.name.replace(word, next_word))


def openings(missed: Job, modules: tuple[str, ...]) -> Iterator[Job]:
    """Sources that hold nothing but slow headers, which its client is likely to include."""
    for module, source, options in missed.hints.likely_openings:
        if module in modules:
            parsed = tool.of(missed).parse([*missed.request.options, *options])
            request = replace(missed.request, source=source, options=parsed.options)
            yield missed._replace(request=replace(request, name_expressions=()), name="headers")
