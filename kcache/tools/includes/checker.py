"""Check that an entry's includes are unchanged, and cache the work for the next entry."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from kcache import tools
from kcache.model.entry import Entry, Lookup
from kcache.model.request import DEFAULT_TOOL, Compiler, IncludeContext, Job
from kcache.tools.includes import conditions
from kcache.tools.includes.headers import (
    Freshness,
    HeaderFile,
    InstalledHeaders,
    folder_of,
    read_header,
)
from kcache.util.stat_cache import StatCache

if TYPE_CHECKING:
    from kcache.tools.includes.replay import Replay


class Checker:
    """Checks entries' includes against the disk."""

    def __init__(self, stat_cache: StatCache | None = None) -> None:
        """With `stat_cache`, later processes can reuse a check that needed only installed files."""
        self._stat_cache = stat_cache
        self._installed = InstalledHeaders()
        self._conditions: dict[str, tuple[Lookup, ...]] = {}  # by the digest of the includes
        self._fresh: dict[object, Freshness] = {}

    def replay(
        self,
        compiler: Compiler,
        context: IncludeContext,
        substitutes: Mapping[str, str] | None = None,
    ) -> "Replay":
        """Return a `Replay` with the compiler's search rules and this checker's cached headers.

        `substitutes`, if given, maps each of the user's headers to the file to read in its place.
        The user's other headers then count as missing.
        """
        prefixes = context.toolkit_prefixes

        def read(path: str) -> HeaderFile | None:
            if path.startswith(prefixes):
                return self._installed.read(path)
            return read_header(path if substitutes is None else substitutes.get(path, ""))

        return tools.named(compiler.tool).replay(compiler, context, read, self._installed.read)

    def check(self, entry: Entry, job: Job) -> Freshness | None:
        """Check that the job would find the entry's headers, and that it meets its conditions.

        Return None if not, or else a `Freshness` that can recheck the headers cheaply.
        """
        changes = tools.of(job).changed_inputs(entry, job, False, self._stat_cache)
        if changes is not None:
            return None if any(changes) else Freshness({})
        digest, compiler, context = entry.includes_digest, job.compiler, job.context
        # The path is left out for NVRTC, which has no headers of its own.
        compiler_path = "" if compiler.tool == DEFAULT_TOOL else compiler.path
        folders = (folder_of(context.origin), context.search, context.cwd, context.toolkit_prefixes)
        # A native caller's result may show a header's folder, as that caller has spelled it.
        spellings = context.is_native and tuple(map(context.spelled, context.search))
        key = (digest, compiler_path, compiler.missing, folders, spellings)
        if (freshness := self._fresh.get(key)) and not freshness.holds():
            freshness = None
        # Only NVRTC's search depends on nothing but the key.
        records = None if compiler_path else self._stat_cache
        if not freshness and records and (kept := records.get(key)):
            freshness = Freshness.of(kept[0])
            self._conditions[digest] = tuple(map(Lookup._make, kept[1]))
        if digest not in self._conditions:
            self._conditions[digest] = conditions.of(entry.inputs.includes)
        if not all(conditions.holds(condition, context) for condition in self._conditions[digest]):
            return None
        if not freshness:
            replay = self.replay(compiler, context)
            if any(replay.mismatches(entry.inputs.includes)):
                return None
            freshness = Freshness(replay.seen)
            if records and not freshness.needs_reading and freshness.statuses.files:
                records.put(key, freshness.statuses, self._conditions[digest])
        if len(self._fresh) > 256:
            self._fresh.clear()
        self._fresh[key] = freshness
        return freshness
