"""Outcomes of lookups and compiles. The values appear in JSON and the index: don't rename them."""

from enum import StrEnum
from typing import NamedTuple

from kcache.util.errors import Cause, Uncacheable, UsageError


class Origin(StrEnum):
    """Where the entry that answered a request came from."""

    STORE = "store"
    LAYER = "layer"
    REMOTE = "remote"
    COMPILER = "compiler"
    FRAMEWORK = "framework"  # the framework's own cache folder, from which nothing is stored


class Requester(StrEnum):
    """Who makes a lookup. `warm` only checks for an entry, so what it finds is not a hit."""

    PROGRAM = "program"
    BUILD = "build"
    WARM = "warm"


class Status(StrEnum):
    """The outcome for a kernel in a batch. MISSING and STALE come only from a check-only run."""

    BUILT = "built"
    CACHED = "cached"
    FAILED = "failed"
    MISSING = "missing"
    STALE = "stale"


class State(StrEnum):
    """Whether an entry's source, headers and requesting package are unchanged since its last use.

    A STALE entry still hits if only that package, or the file named by its `#line`, has changed.
    UNKNOWN means that this machine can't tell, as when it has another compiler.
    """

    FRESH = "fresh"
    STALE = "stale"
    UNKNOWN = "unknown"


class Verdict(StrEnum):
    """Whether a kernel compiled when a program requested it. Recordings keep this for `warm`."""

    FAILED = "refused"
    COMPILED = "compiled"
    UNTRIED = "untried"  # the cache was frozen


class Reason(StrEnum):
    """Why a lookup missed: mostly, the kind of input that differs from the nearest entry's."""

    NEW = "new"
    SOURCE = "source"
    HEADER = "header"
    OPTION = "option"
    TARGET = "target"
    OUTPUT = "output"
    NAME_EXPRESSION = "name expression"
    COMPILER = "compiler"
    PACKAGE = "package"  # the package that requests the kernel has a different version
    PATH = "path"
    DAMAGED = "damaged"
    UNTRUSTED = "untrusted"  # a layer has it, but no trusted release lists it
    FROZEN = "frozen"
    BYPASS = "bypass"  # the compile was left to the program's own compiler

    @property
    def is_staleness(self) -> bool:
        """Whether an earlier build went out of date. A new option or target does not count."""
        return self in (Reason.SOURCE, Reason.HEADER, Reason.COMPILER, Reason.PACKAGE)


class BypassReason(StrEnum):
    """Why a compile was left to the program's own compiler."""

    NVCC = "nvcc"
    JITIFY = "jitify"
    DEVICE_LINKING = "device linking"
    OPTIONS = "options"  # any `Cause`, not only an option
    OWN_FAILURE = "no worker"  # any failure of kcache itself
    UNKNOWN_RELEASE = "unknown CuPy"
    NVVM = "NVVM"
    CALLBACK = "callback"
    PRIVATE_ENTRY_POINT = "private entry point"
    UNKNOWN_CALL = "unknown call"
    FRAMEWORK = "framework"  # a framework's compile that can't be kept, or must be repeated
    COMMAND = "command"  # a compiler that the program started as a process
    DRIVER = "driver"  # the driver's PTX compiler


class Bypass(NamedTuple):
    """Tells a client to leave a compile to the program's own compiler, and why."""

    reason: BypassReason
    detail: str = ""
    cause: Cause | None = None  # if the reason is `options`

    @classmethod
    def of(cls, error: UsageError) -> "Bypass":
        cause = error.cause if isinstance(error, Uncacheable) else Cause.OPTION
        return cls(BypassReason.OPTIONS, str(error), cause)


class Change(NamedTuple):
    """One difference between the current inputs and an entry's."""

    kind: Reason
    input: str
    change: str
    diff: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.input} {self.change}"


class Miss(NamedTuple):
    """Why a job is in no store."""

    kind: Reason
    explanation: str
    seconds: float = 0  # the earlier compile time of the same source or file, if there is one
    cause: str = ""  # the likely cause in plain words, if one is known
    changes: tuple[Change, ...] = ()  # since the nearest entry
    nearest: str = ""  # that entry's key
    layer: str = ""  # a warning, if a layer is unusable, or has it for another GPU or compiler
