"""The interface that every tool implements, and the values that pass through it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from kcache.model.entry import Copy, Entry, Includes
from kcache.model.request import Compiler, Hints, IncludeContext, Job, Request
from kcache.tools.includes.replay import Read, Replay
from kcache.tools.pch_folder import PchFolder

# For a tool's `environment`. The compiler libraries free and take back the same memory for every
# kernel, and would otherwise take a page fault for each page of it.
KEEP_MEMORY_MAPPED = {
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TOP_PAD_": str(16 << 20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class Call(NamedTuple):
    """A compile as a client puts it, before it is in canonical form."""

    compiler: Compiler
    name: str  # for people; no input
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
    """A list of options, taken apart."""

    options: tuple[str, ...]  # in canonical form
    folders: tuple[str, ...]  # to search, as written
    targets: tuple[str, ...]  # as written


class Cost(NamedTuple):
    """A guess at the work in a job, good enough to put compiles in order."""

    seconds: float
    group: str = ""  # equal for jobs that can share precompiled work; empty if it can share none
    shared_seconds: float = 0  # the part of its time that they share
    has_siblings: bool = False  # more of its group are likely to follow

    @property
    def is_worth_keeping(self) -> bool:
        """Whether a header pays even if it is used only once, after an edit or in another run."""
        return bool(self.group) and self.seconds >= 1


class Precompile(IntEnum):
    """What a compile does about a precompiled header for its group."""

    NEVER = 0
    IF_CACHED = 1  # use one if there is one
    INLINE = 2  # or else make one in passing, unless another compile is at it
    SHARED = 3  # or else make one first, or wait for whoever is making it


class RunOptions(NamedTuple):
    """How a job is to be run. None of it changes what the compiler would say."""

    timeout: float
    precompile: Precompile = Precompile.NEVER
    pch_folder: PchFolder | None = None  # where headers outlive the service
    substitutes: Mapping[str, str] | None = None  # files to read in place of the user's headers
    session: str = ""  # names work that a worker may keep open for the next job with this name


class ToolOutput(NamedTuple):
    """What one run of a tool gave."""

    outputs: Mapping[str, bytes]  # by kind, with the job's `emit` among them; none for a refusal
    includes: Includes | None  # the files that it looked at; None if that could not be followed
    copies: Mapping[int, Copy] = {}  # of the user's headers among them
    lowered_names: Mapping[str, str] = {}
    log: str = ""
    report: str = ""  # on each kernel's resources; for a refusal, any advice
    precompiled: bool = False
    stdout: str = ""
    stderr: str = ""
    unset_variables: tuple[str, ...] = ()  # see `variables.py`
    earlier_seconds: float = 0  # of CPU, that earlier jobs of its session spent on it


class Features(NamedTuple):
    """What one build of a tool can do."""

    capabilities: list[int]  # of the GPUs that it compiles for, such as 90; empty if it can't say
    tracks_includes: bool
    has_pch: bool


class Runner(Protocol):
    """A loaded compiler. It is forked into workers, and each does one job at a time."""

    features: Features

    def run(self, job: Job, run_options: RunOptions) -> ToolOutput:
        """A refusal is a product too, if it would come again. Any other no is an InternalError."""


class Tool(ABC):
    """A compiler. Every method but `start` runs in users' programs too, so it loads no compiler."""

    environment: Mapping[str, str] = {}  # variables for the host process that loads it
    followed_variables: Sequence[str] = ()  # those whose values are inputs; see variables.py

    @abstractmethod
    def identify(self, path: str) -> Compiler:
        """Return the exact build that is installed at `path`, or raise NoCompilerError."""

    @abstractmethod
    def parse(self, options: Iterable[str], /) -> Parsed:
        """Put options in canonical form. Raises UsageError for one whose result can't be cached."""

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
        """Return its rules for finding headers. `read_once` reads the compiler's own headers."""
        return Replay(context, read, on_trust=bool(compiler.missing))

    def legacy_fault(self, entry: Entry, job: Job) -> str:
        """Return what an earlier release of kcache may have got wrong in the entry, if anything."""
        return ""

    def companions(self, entry: Entry) -> Sequence[Entry]:
        """Return the entries that follow from this one with no compile, and are stored with it."""
        return ()
