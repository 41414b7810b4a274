"""The interface of a loaded compiler, and the values that pass through it. A hit needs none."""

from collections.abc import Mapping
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple, Protocol

from kcache.model.entry import Copy, Includes
from kcache.model.request import Job

if TYPE_CHECKING:
    from kcache.tools.pch_folder import PchFolder


class Cost(NamedTuple):
    """An estimate of the work in a job, good enough to schedule compiles."""

    seconds: float
    group: str = ""  # equal for jobs that can share precompiled work; empty if it can share none
    shared_seconds: float = 0  # the part of `seconds` that the group can share
    has_siblings: bool = False  # more jobs of the same group are likely to follow

    @property
    def is_worth_a_pch(self) -> bool:
        """Whether the job can use a PCH, and is slow enough that a single later reuse pays off."""
        return bool(self.group) and self.seconds >= 1


class Precompile(IntEnum):
    """Whether a compile uses, or builds, the precompiled header (PCH) of its group."""

    NEVER = 0
    IF_CACHED = 1  # use the PCH if it exists
    INLINE = 2  # use it, or build it along with the kernel unless another compile is doing so
    SHARED = 3  # use it, or build it first, or wait for the compile that is building it


class RunOptions(NamedTuple):
    """How to run a job. Only `substitutes` can change what the compiler produces."""

    timeout: float  # in seconds
    precompile: Precompile = Precompile.NEVER
    pch_folder: "PchFolder | None" = None  # where PCH files outlive the service
    # Maps each of the user's headers to the file to read in its place. Others count as missing.
    substitutes: Mapping[str, str] | None = None
    session: str = ""  # names work, such as a link, that a worker may keep open for its next job


class ToolOutput(NamedTuple):
    """The result of running a tool on one job."""

    outputs: Mapping[str, bytes]  # by kind, including the job's `emit`; empty for a compile error
    includes: Includes | None  # the files that the tool looked for; None if they couldn't be traced
    copies: Mapping[int, Copy] = {}  # the user's headers among them, by header number
    lowered_names: Mapping[str, str] = {}
    log: str = ""
    report: str = ""  # ptxas's report on each kernel's resources; for a compile error, any advice
    precompiled: bool = False  # the compile used or built a PCH
    stdout: str = ""
    stderr: str = ""
    unset_variables: tuple[str, ...] = ()  # variables that the tool looked up and found unset
    clock_macros: tuple[str, ...] = ()  # see clock.py
    earlier_seconds: float = 0  # CPU time that earlier jobs of the session spent on this result


class Features(NamedTuple):
    """What one build of a tool can do."""

    capabilities: list[int]  # compute capabilities that it targets, such as 90; empty if unknown
    tracks_includes: bool  # if False, its includes can't be traced, so its results are not stored
    has_pch: bool


class Runner(Protocol):
    """A loaded compiler. It is forked into workers, and each does one job at a time."""

    features: Features

    def run(self, job: Job, run_options: RunOptions) -> ToolOutput:
        """Compile the job. Return a repeatable compile error as a `ToolOutput` with no outputs.

        Raise UnknownTargetError if the compiler refuses the target, CompilerReplacedError if its
        files have changed, and InternalError for other failures.
        """
