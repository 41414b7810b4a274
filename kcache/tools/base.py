"""The interface that every tool implements, and the values that pass through it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from kcache.model.entry import Copy, Entry, Includes
from kcache.model.request import Compiler, Hints, IncludeContext, Job, Request
from kcache.tools.includes.replay import Read, Replay
from kcache.tools.pch_folder import PchFolder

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


class Cost(NamedTuple):
    """An estimate of the work in a job, good enough to schedule compiles."""

    seconds: float
    group: str = ""  # equal for jobs that can share precompiled work; empty if it can share none
    shared_seconds: float = 0  # the part of `seconds` that the group can share
    has_siblings: bool = False  # more jobs of the same group are likely to follow

    @property
    def is_worth_a_pch(self) -> bool:
        """Whether a PCH pays off even if reused only once, after an edit or in another run."""
        return bool(self.group) and self.seconds >= 1


class Precompile(IntEnum):
    """Whether a compile uses, or builds, the precompiled header (PCH) of its group."""

    NEVER = 0
    IF_CACHED = 1  # use the PCH if it exists
    INLINE = 2  # use it, or build it along with the kernel unless another compile is doing so
    SHARED = 3  # use it, or build it first, or wait for the compile that is building it


class RunOptions(NamedTuple):
    """How to run a job. None of these options changes the compiler's result."""

    timeout: float
    precompile: Precompile = Precompile.NEVER
    pch_folder: PchFolder | None = None  # where PCH files outlive the service
    substitutes: Mapping[str, str] | None = None  # files to read in place of the user's headers
    session: str = ""  # names work, such as a link, that a worker may keep open for its next job


class ToolOutput(NamedTuple):
    """The result of running a tool on one job."""

    outputs: Mapping[str, bytes]  # by kind, including the job's `emit`; empty for a compile error
    includes: Includes | None  # the files that the tool looked for; None if they couldn't be traced
    copies: Mapping[int, Copy] = {}  # of the user's headers among them
    lowered_names: Mapping[str, str] = {}
    log: str = ""
    report: str = ""  # ptxas's report on each kernel's resources; for a compile error, any advice
    precompiled: bool = False
    stdout: str = ""
    stderr: str = ""
    unset_variables: tuple[str, ...] = ()  # see `variables.py`
    earlier_seconds: float = 0  # CPU time that earlier jobs of the session spent on this result


class Features(NamedTuple):
    """What one build of a tool can do."""

    capabilities: list[int]  # compute capabilities that it targets, such as 90; empty if unknown
    tracks_includes: bool
    has_pch: bool


class Runner(Protocol):
    """A loaded compiler. It is forked into workers, and each does one job at a time."""

    features: Features

    def run(self, job: Job, run_options: RunOptions) -> ToolOutput:
        """Compile the job.

        Return a repeatable compile error as a `ToolOutput` with no outputs. Raise InternalError for
        other failures.
        """


class Tool(ABC):
    """A compiler. Only `start` may load it, since the other methods also run in users' programs."""

    environment: Mapping[str, str] = {}  # variables for the host process that loads the compiler
    followed_variables: Sequence[str] = ()  # variables that are part of the key; see variables.py

    @abstractmethod
    def identify(self, path: str) -> Compiler:
        """Return the exact build that is installed at `path`, or raise NoCompilerError."""

    @abstractmethod
    def parse(self, options: Iterable[str], /) -> Parsed:
        """Put options in canonical form. Raise UsageError for one whose result can't be cached."""

    @abstractmethod
    def is_recordable(self, option: str) -> bool:
        """Return whether a canonical option is known to write no file and to run no program."""

    @abstractmethod
    def job(self, call: Call) -> Job:
        """Return the call in canonical form, or raise UsageError with why it can't be cached."""

    @abstractmethod
    def cost(self, job: Job) -> Cost:
        """Estimate how long the job takes to compile, for scheduling."""

    @abstractmethod
    def start(self, compiler: Compiler, scratch: str) -> Runner:
        """Load that exact build, or raise NoCompilerError. It may write only in `scratch`."""

    def needs_linking(self, request: Request) -> bool:
        """Return whether the request's output has to be linked before it can be loaded."""
        return False

    def replay(
        self, compiler: Compiler, context: IncludeContext, read: Read, read_once: Read
    ) -> Replay:
        """Return a `Replay` that finds headers by this tool's rules.

        `read_once` reads the compiler's own headers, and `read` reads all others.
        """
        return Replay(context, read, on_trust=bool(compiler.missing))

    def legacy_fault(self, entry: Entry, job: Job) -> str:
        """Return what an earlier release of kcache may have got wrong in the entry, if anything."""
        return ""

    def companions(self, entry: Entry) -> Sequence[Entry]:
        """Return the entries that are derived from this one with no compile, and stored with it."""
        return ()
