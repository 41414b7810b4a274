"""What a process asks of the compile service."""

from collections.abc import Mapping
from enum import IntEnum, StrEnum
from typing import NamedTuple

from kcache.model.client import Profile
from kcache.model.entry import Entry
from kcache.model.reasons import Miss, Origin
from kcache.model.request import Compiler
from kcache.tools.base import Precompile, RunOptions
from kcache.tools.includes.replay import Freshness
from kcache.tools.pch_folder import PchFolder


class MessageType(StrEnum):
    """The first word of a message to the service."""

    GET = "get"  # an entry for a job
    EXPECT = "expect"  # a program is about to start, and its recordings can be built
    PREPARE = "prepare"  # load a compiler, and say what it can do
    RELEASE = "release"  # a batch is done with its cluster
    CALL = "call"  # to the desk alone: a call that the C library has caught
    LEAVE = "leave"  # this client is done with the service


class Goal(StrEnum):
    """How far the service goes for a job."""

    FETCH = "fetch"  # look in the stores and the remote
    BUILD = "build"  # and compile and store it if it is not there
    REBUILD = "rebuild"  # compile and store it, whatever is there
    COMPILE_ONLY = "trial"  # compile it, and store nothing


class Priority(IntEnum):
    """Who gets the next free worker. The lowest goes first."""

    PROGRAM = 0  # a program is waiting for this very kernel
    BATCH = 1
    SPECULATIVE = 2  # nobody has asked for it, so it gets only what would be idle


class Cluster(NamedTuple):
    """A Dask cluster, as one batch uses it."""

    scheduler: str
    session: str  # tells batches apart
    library: str = ""  # as in the sites of the jobs


class SpeculationContext(NamedTuple):
    """What the service needs to look ahead for a program."""

    program: str  # as its ledger names it
    profiles: tuple[Profile, ...]  # of the compilers that it is known to use
    recordings: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()  # of those that their hints name, the imported ones

    def profile(self, tool: str, library: str) -> Profile:
        fitting = (p for p in self.profiles if (p.compiler.tool, p.library) == (tool, library))
        return next(fitting, Profile("", Compiler.absent(tool, "the program has not used it")))


class Answer(NamedTuple):
    """An entry for a job, and how it was come by."""

    entry: Entry
    origin: Origin
    freshness: Freshness | None = None  # None if it is out of date already
    miss: Miss | None = None  # why it was compiled
    unstored: str | None = None  # why it is in no store


class CompileOptions(NamedTuple):
    """All that comes with a job. The service has no settings, since its clients' may differ."""

    directory: str  # of the store
    goal: Goal = Goal.BUILD
    priority: Priority = Priority.PROGRAM
    layers: tuple[str, ...] = ()
    remote: str = ""
    remote_timeout: float = 10
    timeout: float = 600
    precompile: Precompile | None = None  # None leaves it to the service
    pch_folder: PchFolder | None = None
    stores_errors: bool = True  # not for a kernel that someone is still writing
    slots: int = 0  # so many may compile at once, even if that is more than the machine suits
    cluster: Cluster | None = None  # compile there, not here
    speculation: SpeculationContext | None = None  # with none, nothing is guessed
    miss: Miss | None = None  # if the client has explained it already
    substitutes: Mapping[str, str] | None = None  # files to read in place of the user's headers
    session: str = ""  # as in `Terms`

    @property
    def run_options(self) -> RunOptions:
        precompile = self.precompile or Precompile.NEVER
        return RunOptions(self.timeout, precompile, self.pch_folder, self.substitutes, self.session)
