"""The result of `build` or `warm` for one kernel."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kcache.model.reasons import Origin, Status


@dataclass(frozen=True)
class Outcome:
    """The result for one kernel and one target. `status` and `origin` compare equal to strings."""

    name: str
    arch: str
    status: Status
    key: str | None = None
    reason: str | None = None  # why it was, or would be, compiled
    error: str | None = None
    origin: Origin | None = None
    stored: bool = False  # its entry is in the store or a layer
    seconds: float = 0  # CPU time of the compile; 0 for a cached kernel
    defines: tuple[str, ...] = ()
    log: str = ""
    binary: bytes = field(default=b"", repr=False)
    cause: str | None = None  # the likely cause behind `reason`, in plain words
    refused: bool = False  # a compile error; not FAILED if the recorded program may expect it
    # CuPy generated it, or a program sent it straight to the compiler, so its log is not printed.
    generated: bool = field(default=False, repr=False)
    tool: str = ""  # the compiler or linker that makes it


Progress = Callable[[Outcome, int], None]  # called with each new outcome, and the expected total
