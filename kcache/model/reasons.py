"""The words for what happened. Their values appear in JSON and in the index, so they stay."""

from enum import StrEnum
from typing import NamedTuple

from kcache.util.errors import Cause, Uncacheable, UsageError


class Origin(StrEnum):
    """Where an answer came from."""

    STORE = "store"
    LAYER = "layer"
    REMOTE = "remote"
    COMPILER = "compiler"


class Status(StrEnum):
    """What became of a kernel in a batch. A check alone gives the last two."""

    BUILT = "built"
    CACHED = "cached"
    FAILED = "failed"
    MISSING = "missing"
    STALE = "stale"


class State(StrEnum):
    """Whether a lookup would hit an entry, at the place where it was last used."""

    FRESH = "fresh"
    STALE = "stale"
    UNKNOWN = "unknown"


class Verdict(StrEnum):
    """What the compiler said when a program asked it for a kernel."""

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
    PACKAGE = "package"  # the one that asks for the kernel is at another version
    PATH = "path"
    DAMAGED = "damaged"
    FROZEN = "frozen"
    BYPASS = "bypass"  # it was left to the program's own compiler

    @property
    def is_staleness(self) -> bool:
        """Whether the kernel was built once, and what it was built from has changed."""
        return self in (Reason.SOURCE, Reason.HEADER, Reason.COMPILER, Reason.PACKAGE)


class BypassReason(StrEnum):
    """Why a compile was left to the program's own compiler."""

    NVCC = "nvcc"
    JITIFY = "jitify"
    DEVICE_LINKING = "device linking"
    OPTIONS = "options"
    OWN_FAILURE = "no worker"
    UNKNOWN_RELEASE = "unknown CuPy"
    NVVM = "NVVM"
    CALLBACK = "callback"
    PRIVATE_ENTRY_POINT = "private entry point"
    UNKNOWN_CALL = "unknown call"


class Bypass(NamedTuple):
    """A compile that kcache does not answer."""

    reason: BypassReason
    detail: str = ""
    cause: Cause | None = None  # if the reason is `options`

    @classmethod
    def of(cls, error: UsageError) -> "Bypass":
        cause = error.cause if isinstance(error, Uncacheable) else Cause.OPTION
        return cls(BypassReason.OPTIONS, str(error), cause)


class Change(NamedTuple):
    """One way in which today's inputs differ from an entry's."""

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
    seconds: float = 0  # what the same source or file took to compile before, if it ever was
    cause: str = ""  # in plain words, if there are any
    changes: tuple[Change, ...] = ()  # since the nearest entry
    nearest: str = ""  # that entry's key


class Health(StrEnum):
    """How `doctor` rates a finding. Only a fault makes it fail."""

    OK = "ok"
    NOTE = "note"
    FAULT = "fault"


class Finding(NamedTuple):
    """One line of `doctor`."""

    subject: str
    status: Health
    detail: str
    remedy: str | None = None
