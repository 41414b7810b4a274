"""A cache entry: a compiler's output, with the request and the includes that produced it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kcache.model.reasons import Verdict
from kcache.model.request import Clock, IncludeContext, Request, digest_of
from kcache.util.cached import cached
from kcache.util.errors import SourceError

SOURCE = -1  # in place of a header's number: the source itself
ABSENT = -1  # in place of a header's number: nothing was found

# A compile error is stored with this suffix on the compiler's identity, so that release 0.1.0 never
# takes it for a binary.
COMPILE_ERROR_SUFFIX = " refuses"


class Lookup(NamedTuple):
    """One include search and its result, in a form that can be repeated after the files move.

    `origin` is the number of the including header, or SOURCE. `found` is the number of the header
    that was found, or ABSENT. `kind` says where the preprocessor looked for `spelling`:

    search    along the search path, as for <name>
    beside    in the folder of header `origin`, then along the search path, as for "name"
    next      along the search path, after the place where `origin` was found: #include_next
    restart   #include_next where `origin` was not found by a search; NVRTC treats it as "name"
    first     in the working directory, then along the search path, as for --pre-include
    cwd       in the working directory only, which stands for an in-memory header's folder
    absolute  at exactly that path
    system    the same, in a folder that comes with nvcc or its host compiler

    The other kinds are not searches. Those in `tools/includes/conditions.py` name a fact about the
    caller's include context, whose value must equal `spelling`. There are four more:

    found in        header `origin`, whose path is in the result, is in the -I folder `spelling`
    system folder   `spelling` is a system folder, so gcc ignores it in the search path
    clock           `spelling` is what `__DATE__` and `__TIME__` have shown
    checked         the entry is free of the faults of releases 0.1.0 and 0.2.0
    """

    kind: str
    origin: int
    spelling: str
    found: int


class Header(NamedTuple):
    """A file that a lookup found. Headers are numbered in order of first appearance.

    A header that uses #include_next gets a number for each way in which it was found.
    """

    name: str
    digest: str  # empty if the preprocessor only tested that the file exists
    own: bool  # the user's, not the toolkit's or an installed package's
    same_folder: int  # the number of the first header in the same folder
    same_file: int  # the number of the first header that is the same file, for `#pragma once`


@dataclass(frozen=True)
class Includes:
    """A compile's include searches and the headers found. A hit needs the same results again."""

    headers: tuple[Header, ...] = ()
    lookups: tuple[Lookup, ...] = ()

    @cached
    def digest(self) -> str:
        return digest_of([("includes", json.dumps([self.headers, self.lookups]))])

    def with_condition(self, kind: str, spelling: str = "") -> "Includes":
        return Includes(self.headers, (*self.lookups, Lookup(kind, SOURCE, spelling, ABSENT)))

    def condition(self, kind: str) -> str | None:
        """Return the `spelling` of the first lookup of this kind, or None if there is none.

        A condition is a lookup that records a fact instead of a search: see `Lookup`.
        """
        return next((lookup.spelling for lookup in self.lookups if lookup.kind == kind), None)

    def to_json(self) -> dict[str, Any]:
        return {"headers": self.headers, "lookups": self.lookups}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Includes":
        headers = tuple(map(Header._make, fields["headers"]))
        return cls(headers, tuple(map(Lookup._make, fields["lookups"])))


class Copy(NamedTuple):
    """One of the user's headers, as the compiler read it. `text` is empty if it was not read."""

    path: str
    text: str


class Inputs(NamedTuple):
    """An entry's request, its includes, and copies of the user's headers.

    Most hits need none of these, so `Entry.inputs` unpacks them on first use.
    """

    request: Request
    includes: Includes
    copies: Mapping[int, Copy]  # by header number


class Provenance(NamedTuple):
    """Where, when and how an entry was built. `Entry.key` does not hash this record.

    Paths from `context` can still reach the key, through `Request.paths` or a condition.
    """

    context: IncludeContext
    host: str
    time: float
    seconds: float  # CPU time, which leaves out waiting
    pch: bool
    speculative: bool = False  # compiled before any program requested it
    # Like `Job.parts`, with the digest of a request in place of each job.
    parts: tuple[tuple[str, str, str], ...] = ()


@dataclass(frozen=True)
class Entry:
    """A compiler's result for a request, and the inputs that it depends on. Immutable."""

    request_digest: str
    compiler: str  # the compiler's identity
    includes_digest: str  # empty if the includes could not be traced; the entry is then not stored
    source_digest: str
    name: str
    defines: str  # to tell the variants of a matrix apart
    arch: str
    emit: str
    lowered_names: Mapping[str, str]
    log: str = field(repr=False)
    report: str = field(repr=False)  # ptxas's resource report, or the hint for a compile error
    built: Provenance = field(repr=False)
    binary: bytes = field(repr=False)  # the output that was asked for, of the kind `emit`
    load_inputs: Callable[[], Inputs] = field(repr=False, compare=False)
    file: bytes = field(default=b"", repr=False, compare=False)  # the encoded entry file
    tool: str = "nvrtc"  # release 0.1.0 had only NVRTC, and its entries name no tool
    other_outputs: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # by kind
    failed: bool = False  # a cached compile error, which has no binary
    stdout: str = field(default="", repr=False)  # what the compiler printed, apart from its log
    stderr: str = field(default="", repr=False)
    # The variables that the compiler read and found unset. None in releases up to 0.2.0.
    unset_variables: tuple[str, ...] | None = field(default=None, repr=False)
    # Which of `__DATE__` and `__TIME__` it uses, and the time that they show. Releases up to 0.3.0
    # held the clock at zero, and did not note the macros.
    clock_macros: tuple[str, ...] | None = field(default=(), repr=False)
    clock: Clock = field(default=Clock(), repr=False)

    @property
    def is_host_code(self) -> bool:
        return False

    @property
    def is_legacy(self) -> bool:
        """Whether release 0.1.0 or 0.2.0 built this entry."""
        return self.unset_variables is None

    @property
    def verdict(self) -> Verdict:
        return Verdict.FAILED if self.failed else Verdict.COMPILED

    @property
    def filed_compiler(self) -> str:
        """The compiler's identity as stored and hashed: with a suffix, for a compile error."""
        return self.compiler + COMPILE_ERROR_SUFFIX if self.failed else self.compiler

    @cached
    def key(self) -> str:
        return digest_of(
            [
                ("request", self.request_digest),
                ("compiler", self.filed_compiler),
                ("includes", self.includes_digest),
            ]
        )

    @cached
    def inputs(self) -> Inputs:
        """The inputs, unpacked on first use, as most hits need none. May raise DamagedError."""
        return self.load_inputs()

    def output(self, kind: str = "") -> bytes:
        """Return `binary` if `kind` is empty, or else that one of `other_outputs` (b"" if none)."""
        return self.other_outputs.get(kind, b"") if kind else self.binary

    def compile_error(self, name: str, log: str) -> SourceError:
        """Return the exception for this failed compile, with the caller's kernel name and log."""
        return SourceError(f"{name} failed to compile", log, self.report)
