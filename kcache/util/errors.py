"""kcache's exceptions. Each message names the cause and, where there is one, the remedy."""

from collections.abc import Iterable
from enum import StrEnum

INSTALL_HINT = "install the cuda12 or cuda13 extra, as in: pip install '.[cuda12]'"


class KcacheError(Exception):
    """The base of kcache's own errors. A command prints the message, without a traceback."""


class UsageError(KcacheError):
    """A call, an input file, a manifest or a setting is wrong."""


class Cause(StrEnum):
    """Why kcache can't cache a call; see `Uncacheable`.

    `stats` counts each cause. It lists their total under the bypass reason `options`, even for
    causes that are not about an option.
    """

    OPTION = "unsupported option"
    OWN_PCH = "own precompiled header"
    OUTPUT = "unsupported output"
    HEADER_NAME = "header name"
    SELF_INCLUDE = "include of the source"
    TEXT = "unsupported text"
    REJECTED_OPTION = "rejected option"
    REJECTED_PTX = "rejected PTX"
    FAILED_LINK = "failed link"
    FAILED_COMPILE = "failed compile"
    CHANGED = "changed input"
    LINK_INPUT = "link input"
    VARIABLE = "variable"
    COMPILER = "unsupported compiler"


class Uncacheable(UsageError):
    """kcache can't reproduce exactly what the compiler would do with this call.

    A program's call is then left to its own compiler, or fails if the cache is frozen.
    """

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
    """A compiler (NVRTC, nvcc or nvJitLink) is not installed, or can't be loaded or started."""


class CompilerReplacedError(NoCompilerError):
    """A compiler's files changed after this process identified it, so kcache refuses to use it."""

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
    """A compile failed, but not through a known fault in the kernel, so the failure is not cached.

    For example, the compiler crashed or timed out, or the service could not be reached. A program's
    call is then left to its own compiler.
    """


class Cancelled(KcacheError):
    """Work was stopped before it finished. This says nothing about the kernel, and is not cached.

    Its requester cancelled it or ended, or a speculative compile had to make way for other work.
    """


class Starved(Cancelled):
    """Stops a speculative compile that gets too little CPU time while others may be waiting for it.

    A speculative compile builds a predicted kernel at low priority, so on a busy machine it could
    hold up a program. Its worker is killed, the job is queued again, and speculation pauses.
    """


class FrozenMissError(KcacheError):
    """A kernel needs compiling, but the `frozen` setting forbids that, so the call fails."""


class LoadError(KcacheError):
    """A binary could not be put on a device, or its module can't be used here."""


class KernelNotFoundError(KcacheError):
    """A module has no such kernel or variable.

    `available` lists its kernels or its variables, whichever was asked for. If none can be read
    from the binary, as after `Module.wrap`, it lists the module's name expressions, if any.
    """

    def __init__(self, name: str, available: Iterable[str] = ()) -> None:
        self.available = tuple(available)
        super().__init__(name, self.available)

    def __str__(self) -> str:
        known = f"; it has {', '.join(self.available)}" if self.available else ""
        return f"the module has no {self.args[0]!r}{known}"


class DamagedError(KcacheError):
    """An entry file, a bundle or the index is corrupt or malformed, and can't be used."""


class NewerFormatError(DamagedError):
    """A later release of kcache wrote this file."""

    def __str__(self) -> str:
        return f"{self.args[0]}; upgrade kcache"


class UntrustedError(KcacheError):
    """A file can't be used, because no release that a trusted key has signed lists it."""


class CannotCheck(KcacheError):
    """`verify` can't recompile or load an entry here, so it counts it as unchecked, not faulty."""


def described(error: Exception) -> str:
    """Return an error's message. That of an OSError is its file and its cause, with no number."""
    if isinstance(error, OSError):
        return f"{error.filename}: " * bool(error.filename) + str(error.strerror or error)
    return str(error)


def suggestion(word: str, valid: Iterable[str]) -> str:
    """Return the hint for an unknown word: the closest valid word, or else the list of them."""
    import difflib

    choices = sorted(valid)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(choices)}"
