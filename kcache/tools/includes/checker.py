"""Check that an entry's includes are unchanged, and cache the work for the next entry."""

from collections.abc import Mapping

from kcache import tools
from kcache.model.entry import Entry, Lookup
from kcache.model.request import DEFAULT_TOOL, Compiler, IncludeContext, Job
from kcache.tools.includes import conditions
from kcache.tools.includes.replay import (
    Freshness,
    HeaderFile,
    InstalledHeaders,
    Replay,
    folder_of,
    read_header,
)


class Checker:
    """Checks entries' includes against the disk."""

    def __init__(self) -> None:
        self._installed = InstalledHeaders()
        self._conditions: dict[str, tuple[Lookup, ...]] = {}  # by the digest of the includes
        self._fresh: dict[object, Freshness] = {}

    def replay(
        self,
        compiler: Compiler,
        context: IncludeContext,
        substitutes: Mapping[str, str] | None = None,
    ) -> Replay:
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
        if (changes := tools.of(job).changed_inputs(entry, job, diffs=False)) is not None:
            return None if any(changes) else Freshness({})
        digest, compiler, context = entry.includes_digest, job.compiler, job.context
        if digest not in self._conditions:
            self._conditions[digest] = conditions.of(entry.inputs.includes)
        if not all(conditions.holds(condition, context) for condition in self._conditions[digest]):
            return None
        # The path is left out for NVRTC, which has no headers of its own.
        compiler_path = "" if compiler.tool == DEFAULT_TOOL else compiler.path
        folders = (folder_of(context.origin), context.search, context.cwd)
        key = (digest, compiler_path, compiler.missing, folders)
        freshness = self._fresh.get(key)
        if freshness is None or not freshness.holds():
            replay = self.replay(compiler, context)
            if any(replay.mismatches(entry.inputs.includes)):
                return None
            if len(self._fresh) > 256:
                self._fresh.clear()
            freshness = self._fresh[key] = Freshness(replay.seen)
        return freshness
