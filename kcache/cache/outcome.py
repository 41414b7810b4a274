"""What a batch says of each kernel."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kcache.model.reasons import Origin, Status


@dataclass(frozen=True)
class Outcome:
    """What became of one kernel for one target. Its status and origin compare equal to text."""

    name: str
    arch: str
    status: Status
    key: str | None = None
    reason: str | None = None  # why it was, or would be, compiled
    error: str | None = None
    origin: Origin | None = None
    stored: bool = False
    seconds: float = 0
    defines: tuple[str, ...] = ()
    log: str = ""
    binary: bytes = field(default=b"", repr=False)
    cause: str | None = None  # the reason in plain words
    refused: bool = False  # the compiler said no; a recorded program may expect that
    generated: bool = field(default=False, repr=False)  # a client wrote its source, not a person
    tool: str = ""  # the compiler or linker that makes it


Progress = Callable[[Outcome, int], None]  # each outcome as it is known, and how many there are
