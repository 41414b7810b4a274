"""For `inspect FILE`: find the builds of a source file that the store lacks, and say why."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from kcache import tools
from kcache.admin import queries
from kcache.admin.misses import Missed
from kcache.cache.explain import nearest
from kcache.cache.lookup import Stores
from kcache.inputs import sources
from kcache.inputs.kernel import Kernel, PathLike
from kcache.model.client import Registry
from kcache.model.entry import Entry
from kcache.model.reasons import Reason
from kcache.model.request import Job
from kcache.settings import Settings
from kcache.tools import BACKENDS
from kcache.util import text
from kcache.util.errors import KcacheError, UsageError


class MissingBuilds:
    """Works out which builds of a file the user is likely to need, and looks them up."""

    def __init__(self, settings: Settings, stores: Stores, clients: Registry) -> None:
        self._settings = settings
        self._stores = stores
        self._clients = clients

    def find(self, changes: Kernel, latest: Entry | None) -> list[Missed]:
        """Return the builds of the file `changes.source` that would miss.

        If `changes` gives targets, options or include folders, and `latest` is an NVRTC or nvcc
        entry of the file, check that build with the changes. Otherwise check the file's builds in
        the nearest manifest, if there is a valid one, leaving out misses that are due to edits.

        If the source is not a file, return [], or raise UsageError if `changes` gives options or
        include folders.
        """
        if not os.path.isfile(changes.source):
            if changes.options or changes.include:
                raise UsageError("-D, -I and --option describe a build of a file; name one")
            return []
        has_changes = changes.arch or changes.options or changes.include
        if has_changes and latest and latest.tool in BACKENDS:
            kernel = self._changed(latest, changes)
            return list(self._misses(self._jobs(kernel, kernel.arch), ignored=()))
        with suppress(KcacheError):  # a missing or broken manifest must not fail `inspect`
            jobs = [j for j in self._jobs(".") if _is_file(j, changes.source)]
            # Leave out misses due to edits, which `inspect` already shows as stale entries.
            return list(self._misses(jobs, ignored=(Reason.SOURCE, Reason.HEADER)))
        return []

    def of_manifest(self, path: str, arch: Sequence[str]) -> list[Missed]:
        """Return the builds of a manifest and of its recordings that would miss."""
        settings = queries.with_a_target(self._settings, self._stores)
        items = sources.items(settings, self._clients.profile, [path], arch)
        return list(self._misses([x.job for x in items if not x.job.parts], ignored=()))

    def _jobs(self, source: Kernel | str, arch: str | Sequence[str] = ()) -> list[Job]:
        items = sources.items(self._settings, self._clients.profile, [source], arch)
        return [item.job for item in items]

    def _changed(self, entry: Entry, changes: Kernel) -> Kernel:
        """Return a kernel that builds the file `changes.source` the way that `entry` was built.

        Targets and options in `changes` override the entry's, and its folders are searched first.
        """
        request, context = entry.inputs.request, entry.built.context
        profile = self._clients.profile(entry.tool)
        kept = list(request.options)
        if has_defaults := set(profile.added_to(request.options)) <= set(kept):
            for default in profile.options:
                kept.remove(default)  # `cupy_defaults` adds it back
        asked = tools.named(entry.tool).parse(changes.options).options
        replaced = {option.partition("=")[0] for option in asked}
        added = [text.absolute(os.fspath(folder), os.getcwd()) for folder in changes.include]
        return replace(
            changes,
            arch=changes.arch or entry.arch,
            include=[*added, *(folder for folder in context.own_folders if folder not in added)],
            options=[*(o for o in kept if o.partition("=")[0] not in replaced), *changes.options],
            name_expressions=request.name_expressions,
            headers=dict(request.headers),
            emit="ltoir" if entry.emit == "ltoir" else None,
            cupy_defaults=has_defaults,
            backend=entry.tool,
        )

    def _misses(self, jobs: list[Job], ignored: tuple[Reason, ...]) -> Iterator[Missed]:
        for job in jobs:
            if not self._stores.find(job):
                miss = nearest.explain_miss(self._stores, job, diffs=True)
                if miss.kind not in ignored:
                    yield Missed(job.name, job.request.arch, miss)


def _is_file(job: Job, path: PathLike) -> bool:
    """Return whether the job's source file is `path`. Most recorded kernels have no file."""
    return os.path.exists(job.context.file) and os.path.samefile(job.context.file, path)
