"""The interface that every tool implements. running.py has that of a loaded compiler."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kcache.model.entry import Entry
from kcache.model.reasons import Change
from kcache.model.request import Compiler, Hints, IncludeContext, Job, Request
from kcache.tools.includes.headers import Read
from kcache.tools.source_paths import without_line_path
from kcache.util import text
from kcache.util.stat_cache import StatCache

if TYPE_CHECKING:  # a hit needs none of these
    from kcache.tools.includes.replay import Replay
    from kcache.tools.running import Cost, Runner

# For a tool's `environment`: stops malloc from returning memory to the system. The compiler
# libraries free and reallocate the same memory for every kernel, and would otherwise take a page
# fault for each page of it.
KEEP_MEMORY_MAPPED = {
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TOP_PAD_": str(16 << 20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class Call(NamedTuple):
    """A compile as a client asks for it, before it is put in canonical form."""

    compiler: Compiler
    name: str  # for display only; not part of the key
    source: str
    options: Sequence[str]  # without folders and targets
    arch: str
    emit: str  # the output that is wanted
    context: IncludeContext = IncludeContext()
    name_expressions: Iterable[str] = ()
    headers: Mapping[str, str] = {}  # in memory
    binaries: Mapping[str, bytes] = {}  # inputs that are not text, as a linker takes
    hints: Hints = Hints()


class Parsed(NamedTuple):
    """A list of options, with the include folders and the targets split off."""

    options: tuple[str, ...]  # in canonical form
    folders: tuple[str, ...]  # to search, as written
    targets: tuple[str, ...]  # as written


class Tool(ABC):
    """A compiler. Only `start` may load it, since the other methods also run in users' programs."""

    environment: Mapping[str, str] = {}  # variables for the host process that loads the compiler
    followed_variables: Sequence[str] = ()  # variables that are part of the key; see variables.py

    @abstractmethod
    def identify(self, path: str) -> Compiler:
        """Return the exact build that is installed at `path`, or raise NoCompilerError."""

    @abstractmethod
    def parse(self, options: Iterable[str], /) -> Parsed:
        """Split off the include folders and targets, and put the other options in canonical form.

        Raise UsageError for an option that is malformed or can't be cached.
        """

    @abstractmethod
    def is_recordable(self, option: str) -> bool:
        """Return whether a canonical option is known to write no file and to run no program.

        Only such options may be in a recording.
        """

    @abstractmethod
    def job(self, call: Call) -> Job:
        """Return the call's job, in canonical form. Raise UsageError if it can't be cached."""

    @abstractmethod
    def cost(self, job: Job) -> "Cost":
        """Estimate how long the job takes to compile, for scheduling."""

    @abstractmethod
    def start(self, compiler: Compiler, scratch: str) -> "Runner":
        """Load that exact build, or raise NoCompilerError. `scratch` is for its temporary files."""

    def pch_seed(self, job: Job) -> Job:
        """Return the cheapest job that builds the same precompiled header as `job`."""
        return job

    def needs_linking(self, request: Request) -> bool:
        """Return whether the request's output has to be linked before it can be loaded."""
        return False

    def replay(
        self, compiler: Compiler, context: IncludeContext, read: Read, read_system: Read
    ) -> "Replay":
        """Return a `Replay` that finds headers by this tool's rules; by default, NVRTC's.

        `read` reads headers, including the toolkit's. Only nvcc uses `read_system`, which is
        for the folders that come with nvcc or its host compiler.
        """
        from kcache.tools.includes.replay import Replay

        return Replay(context, read, on_trust=bool(compiler.missing))

    def changed_inputs(
        self, entry: Entry, job: Job, diffs: bool, stat_cache: StatCache | None = None
    ) -> Iterator[Change] | None:
        """Yield how the job's files differ from an entry's. None leaves that to `replay`.

        For an entry of another request, this may yield nothing although they differ.
        """
        return None

    def files_read(self, entry: Entry, context: IncludeContext) -> Iterable[str] | None:
        """Return where an entry's files are in this context, or None to leave that to `replay`."""
        return None

    def source_in(self, file: str) -> str:
        """Return a file's text as a request holds it. Raise UsageError if it can't be read."""
        return without_line_path(text.read(file))[0]

    def companions(self, entry: Entry) -> Sequence[Entry]:
        """Return further entries to store with this one, derived from it with no compile.

        Only a link has any: they record that nvJitLink accepted its inputs.
        """
        return ()
