"""The types of message that the compile service takes, and the values that they carry."""

from collections.abc import Mapping
from enum import IntEnum, StrEnum
from typing import NamedTuple

from kcache.model.client import Profile
from kcache.model.reasons import Miss
from kcache.model.request import Compiler
from kcache.tools.pch_folder import PchFolder
from kcache.tools.running import Precompile, RunOptions


class MessageType(StrEnum):
    """What a message asks for. It is sent as the `type` field of the head."""

    GET = "get"  # an entry for a job
    FETCH_BY_KEY = "fetch by key"  # copy an entry from the remote into the store
    WROTE = "wrote"  # the client has stored something, so `auto_prune` may have work
    EXPECT = "expect"  # a program is about to start, and its recordings can be built
    PREPARE = "prepare"  # load a compiler, and say what it can do
    RELEASE = "release"  # a batch is done with its cluster
    CALL = "call"  # for the proxy only: a call that the C library has caught
    LEAVE = "leave"  # this client is done with the service


class Goal(StrEnum):
    """What the service is to do with a job."""

    FETCH = "fetch"  # only look in the remote, and copy a fresh entry into the store
    BUILD = "build"  # use a fresh entry from the remote or the stores, or else compile and store
    REBUILD = "rebuild"  # compile and store, even if there is an entry
    COMPILE_ONLY = "compile only"  # compile, and store nothing


class Priority(IntEnum):
    """Who gets the next free worker. The lowest goes first."""

    PROGRAM = 0  # a program is waiting for this very kernel
    BATCH = 1
    SPECULATIVE = 2  # nobody has asked for it, so it gets only idle slots


class Cluster(NamedTuple):
    """A Dask cluster, as one batch uses it."""

    scheduler: str
    session: str  # tells batches apart
    library: str = ""  # the compiler library that the jobs' program loaded; empty for CuPy


class SpeculationContext(NamedTuple):
    """What the service needs to predict a program's next kernels and compile them early."""

    program: str  # its id in the usage log
    profiles: tuple[Profile, ...]  # of the compilers that it is known to use
    recordings: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()  # the modules in the hints' `pch_seeds` that it has imported

    def profile(self, tool: str, library: str) -> Profile:
        """Return the program's profile for a tool and library; if none, one with no compiler."""
        fitting = (p for p in self.profiles if (p.compiler.tool, p.library) == (tool, library))
        return next(fitting, Profile("", Compiler.absent(tool, "the program has not used it")))


class CompileOptions(NamedTuple):
    """The settings sent with each job. The service has none, since its clients' may differ."""

    directory: str  # of the store
    goal: Goal = Goal.BUILD
    priority: Priority = Priority.PROGRAM
    layers: tuple[str, ...] = ()
    remote: str = ""
    remote_timeout: float = 10
    trusted_keys: tuple[str, ...] = ()
    timeout: float = 600
    max_size: int | None = None  # evict down to this after a write; None if `auto_prune` is off
    started: float = 0  # when the client's command started; what was used since is not evicted
    pid: int = 0  # of that client
    precompile: Precompile | None = None  # None leaves it to the service
    pch_folder: PchFolder | None = None
    stores_errors: bool = True  # cache compile errors; off for a kernel still being written
    slots: int = 0  # allow this many compiles at once, even if that is more than suits the machine
    cluster: Cluster | None = None  # compile there, not here
    speculation: SpeculationContext | None = None  # None turns speculative compiles off
    miss: Miss | None = None  # if the client has explained it already
    substitutes: Mapping[str, str] | None = None  # files to read in place of the user's headers
    session: str = ""  # names a link that a worker may keep open for its next job

    @property
    def run_options(self) -> RunOptions:
        precompile = self.precompile or Precompile.NEVER
        return RunOptions(self.timeout, precompile, self.pch_folder, self.substitutes, self.session)
