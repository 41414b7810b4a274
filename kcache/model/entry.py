"""A built kernel, with everything that the compiler saw."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kcache.model.reasons import Verdict
from kcache.model.request import IncludeContext, Request, digest_of
from kcache.util.cached import cached
from kcache.util.errors import SourceError

SOURCE = -1  # in place of a header's number: the source itself
ABSENT = -1  # in place of a header's number: nothing was found

# A refusal is filed under another compiler's name, so release 0.1.0 never takes it for a binary.
COMPILE_ERROR_SUFFIX = " refuses"


class Lookup(NamedTuple):
    """One question that the preprocessor asked, free of any path, and its answer.

    search    along the search path, as for <name>
    beside    in the folder of header `origin`, then along the search path, as for "name"
    next      along the search path, after the place where `origin` was found: #include_next
    restart   the same where `origin` was not searched for, which NVRTC takes as a plain "name"
    first     in the working directory, then along the search path, as for --pre-include
    cwd       in the working directory alone, where an in-memory header has its neighbours
    absolute  at that very path
    system    the same, in a folder that comes with nvcc or its host compiler

    The other kinds ask nothing. Those in `tools/conditions.py` state a fact about the caller's
    site, whose value must be `spelling`. There are two more:

    system folder   `spelling` is one, so gcc takes no notice of it in the search path
    checked   the entry is not among those that an earlier release may have got wrong
    """

    kind: str
    origin: int
    spelling: str
    found: int


class Header(NamedTuple):
    """A file that a lookup found. Headers are numbered in order of first appearance.

    One that uses #include_next has a number for each way in which it was found.
    """

    name: str
    digest: str  # empty if only its existence was asked about
    own: bool  # the user's, not the toolkit's
    same_folder: int  # the first header in the same folder
    same_file: int  # the first header that is the same file, which `#pragma once` cares about


@dataclass(frozen=True)
class Includes:
    """All that a compile learned from the file system."""

    headers: tuple[Header, ...] = ()
    lookups: tuple[Lookup, ...] = ()

    @cached
    def digest(self) -> str:
        return digest_of([("includes", json.dumps([self.headers, self.lookups]))])

    def with_condition(self, kind: str, spelling: str = "") -> "Includes":
        return Includes(self.headers, (*self.lookups, Lookup(kind, SOURCE, spelling, ABSENT)))

    def condition(self, kind: str) -> str | None:
        return next((lookup.spelling for lookup in self.lookups if lookup.kind == kind), None)

    def to_json(self) -> dict[str, Any]:
        return {"headers": self.headers, "lookups": self.lookups}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Includes":
        return cls(
            tuple(map(Header._make, fields["headers"])), tuple(map(Lookup._make, fields["lookups"]))
        )


class Copy(NamedTuple):
    """One of the user's headers as it was read."""

    path: str
    text: str


class Inputs(NamedTuple):
    """What an entry was built from."""

    request: Request
    includes: Includes
    copies: Mapping[int, Copy]  # by header number


class Provenance(NamedTuple):
    """Where and when an entry was built. None of it is in the key."""

    context: IncludeContext
    host: str
    time: float
    seconds: float  # of CPU, so that waiting is left out
    pch: bool
    speculative: bool = False  # nobody had asked for it yet
    parts: tuple[
        tuple[str, str, str], ...
    ] = ()  # as a job's, with the request in place of each job


@dataclass(frozen=True)
class Entry:
    """A compiler's answer to a request, and what that rests on. It never changes."""

    request_digest: str
    compiler: str  # its identity
    includes_digest: str  # empty if the includes could not be followed; never stored then
    source_digest: str
    name: str
    defines: str  # to tell the variants of a matrix apart
    arch: str
    emit: str
    lowered_names: Mapping[str, str]
    log: str = field(repr=False)
    report: str = field(repr=False)  # ptxas's, on each kernel's resources; or a refusal's hint
    built: Provenance = field(repr=False)
    binary: bytes = field(repr=False)  # the output that was asked for, of the kind `emit`
    load_inputs: Callable[[], Inputs] = field(repr=False, compare=False)
    file: bytes = field(default=b"", repr=False, compare=False)  # what it was decoded from
    tool: str = "nvrtc"  # the only one of release 0.1.0, whose entries do not say
    other_outputs: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # by kind
    failed: bool = False  # the answer is no, and there is no binary
    stdout: str = field(default="", repr=False)  # what the compiler wrote there, beside its log
    stderr: str = field(default="", repr=False)
    # The variables that the compiler read and found unset. Releases up to 0.2.0 did not watch.
    unset_variables: tuple[str, ...] | None = field(default=None, repr=False)

    @property
    def is_legacy(self) -> bool:
        """Whether release 0.1.0 or 0.2.0 built it."""
        return self.unset_variables is None

    @property
    def verdict(self) -> Verdict:
        return Verdict.FAILED if self.failed else Verdict.COMPILED

    @property
    def filed_compiler(self) -> str:
        return self.compiler + COMPILE_ERROR_SUFFIX * self.failed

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
        """Unpacked on demand: most hits know the include set already, by its digest."""
        return self.load_inputs()

    def output(self, kind: str = "") -> bytes:
        """With no kind, the one that was asked for."""
        return self.other_outputs.get(kind, b"") if kind else self.binary

    def compile_error(self, name: str, log: str) -> SourceError:
        """The error for a caller who knows the kernel by `name`, and would have got `log`."""
        return SourceError(f"{name} failed to compile", log, self.report)
