"""kcache's exceptions. Each message names the cause and, where there is one, the remedy."""

from collections.abc import Iterable
from enum import StrEnum

INSTALL_HINT = "install the cuda12 or cuda13 extra, as in: pip install '.[cuda12]'"


class KcacheError(Exception):
    """The base of everything that kcache raises."""


class UsageError(KcacheError):
    """A call, an input file, a manifest or a setting is wrong."""


class Cause(StrEnum):
    """What makes a call uncacheable. `stats` counts each, and gives their total as `options`."""

    OPTION = "unsupported option"
    OWN_PCH = "own precompiled header"
    OUTPUT = "unsupported output"
    HEADER_NAME = "header name"
    SELF_INCLUDE = "include of the source"
    TEXT = "unsupported text"
    REJECTED_OPTION = "rejected option"
    REJECTED_PTX = "rejected PTX"
    FAILED_LINK = "failed link"
    LINK_INPUT = "link input"
    VARIABLE = "variable"
    COMPILER = "unsupported compiler"


class Uncacheable(UsageError):
    """kcache can't answer this call exactly. A program's call then goes to the real compiler."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(cause, message)
        self.cause = Cause(cause)

    def __str__(self) -> str:
        return str(self.args[1])


class UnknownTargetError(UsageError):
    """The compiler does not support the requested target."""

    @classmethod
    def of(cls, compiler: str, target: str, capabilities: Iterable[int]) -> "UnknownTargetError":
        known = ", ".join(f"sm_{number}" for number in capabilities)
        return cls(f"{compiler} has no target {target}; it has {known}")


class NoCompilerError(KcacheError):
    """NVRTC is not installed, or does not load."""


class CompilerReplacedError(NoCompilerError):
    """The library on disk is no longer the build that this process found there."""

    def __str__(self) -> str:
        return f"{self.args[0]} was replaced while this process was running"


class CompileError(KcacheError):
    """A kernel was not compiled. `log` is what the compiler said, if it got that far."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message, log)
        self.log = log

    def __str__(self) -> str:
        return f"{self.args[0]}\n{self.log}".rstrip()


class SourceError(CompileError):
    """The compiler ran to completion and rejected the kernel. `hint` is kcache's own advice."""

    def __init__(self, message: str, log: str = "", hint: str = "") -> None:
        super().__init__(message, log)
        self.args = (message, log, hint)

    def __str__(self) -> str:
        return super().__str__() + (f"\nhint: {self.args[2]}" if self.args[2] else "")


class InternalError(CompileError):
    """No answer came from the compiler: it crashed or ran out of time, or kcache itself failed."""


class Cancelled(KcacheError):
    """The requester cancelled the work."""


class Starved(Cancelled):
    """A speculative compile got too little CPU time while a program may have been waiting."""


class FrozenMissError(KcacheError):
    """A kernel would have been compiled while the cache is frozen."""


class LoadError(KcacheError):
    """A binary could not be put on a device, or its module can't be used here."""


class KernelNotFoundError(KcacheError):
    """A module has no such kernel or variable. `available` holds the names that it has."""

    def __init__(self, name: str, available: Iterable[str] = ()) -> None:
        self.available = tuple(available)
        super().__init__(name, self.available)

    def __str__(self) -> str:
        known = f"; it has {', '.join(self.available)}" if self.available else ""
        return f"the module has no {self.args[0]!r}{known}"


class DamagedError(KcacheError):
    """Stored bytes are not what was written."""


class CannotCheck(KcacheError):
    """`verify` lacks something that a check needs. The entry itself may be fine."""


def suggestion(word: str, valid: Iterable[str]) -> str:
    """Return the hint for an unknown word: the closest valid word, or else the list of them."""
    import difflib

    choices = sorted(valid)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(choices)}"
