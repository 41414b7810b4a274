"""Outcomes of lookups and compiles. The values appear in JSON and the index: don't rename them."""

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
    """The outcome for a kernel in a batch. MISSING and STALE come only from a check-only run."""

    BUILT = "built"
    CACHED = "cached"
    FAILED = "failed"
    MISSING = "missing"
    STALE = "stale"


class State(StrEnum):
    """Whether a lookup would hit an entry, in the include context where it was last used."""

    FRESH = "fresh"
    STALE = "stale"
    UNKNOWN = "unknown"


class Verdict(StrEnum):
    """The result of the compile when a program requested a kernel."""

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
    FROZEN = "frozen"
    BYPASS = "bypass"  # the compile was left to the program's own compiler

    @property
    def is_staleness(self) -> bool:
        """Whether the kernel was built before, and one of its inputs has changed since."""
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
    """A compile that kcache leaves to the program's own compiler."""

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
