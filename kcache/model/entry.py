"""A cache entry: files, the request that made them, and the conditions under which they hit."""

import json
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple, Self

from kcache.model.reasons import Verdict
from kcache.model.request import Clock, IncludeContext, Job, Request, digest_of
from kcache.util.blobs import Blob
from kcache.util.cached import cached
from kcache.util.errors import SourceError

BUCKET = "v2"  # the folder for this format of entries, in a store and in a remote
SOURCE = -1  # in place of a header's number: the source itself
ABSENT = -1  # in place of a header's number: nothing was found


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
    caller's include context, whose value must equal `spelling`. There are three more:

    found in        header `origin`, whose path is in the result, is in the -I folder `spelling`
    system folder   `spelling` is a system folder, so gcc ignores it in the search path
    clock           `spelling` is what `__DATE__` and `__TIME__` have shown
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
    def from_json(cls, given: Mapping[str, Any]) -> "Includes":
        headers = tuple(map(Header._make, given["headers"]))
        return cls(headers, tuple(map(Lookup._make, given["lookups"])))


class Copy(NamedTuple):
    """One of the user's headers, as the compiler read it. `text` is empty if it was not read."""

    path: str
    text: str


class Inputs(NamedTuple):
    """An entry's request, its includes, and copies of the user's headers.

    Most hits need none of these, so `Entry.inputs` unpacks them on first use.
    """

    request: Request
    includes: Includes = Includes()
    copies: Mapping[int, Copy] = {}  # by header number


class Provenance(NamedTuple):
    """Where, when and how an entry was built. `Entry.key` does not hash this record.

    Paths from `context` can still reach the key, through `Request.paths` or a condition.
    """

    context: IncludeContext
    host: str
    time: float
    seconds: float  # CPU time, which leaves out waiting
    pch: bool = False
    speculative: bool = False  # compiled before any program requested it
    # Like `Job.parts`, with the digest of a request in place of each job.
    parts: tuple[tuple[str, str, str], ...] = ()


def key_ending(request_digest: str, conditions: Mapping[str, str]) -> str:
    """Return how the keys of a request's entries end that are valid under these conditions."""
    listed = json.dumps(conditions, sort_keys=True) if conditions else "{}"
    return digest_of([("request", request_digest), ("conditions", listed)])[:32]


@dataclass(frozen=True, kw_only=True, repr=False)
class Head:
    """All that is known of an entry without its files and its inputs."""

    request_digest: str
    source_digest: str
    name: str
    defines: str  # to tell the variants of a matrix apart
    arch: str
    emit: str  # the kind of output, such as "cubin" or "graph"
    compiler: str  # the compiler's identity, or a framework's name and version
    tool: str = ""  # which can build it again; empty if only its framework can
    built: Provenance
    includes_digest: str  # empty if the includes could not be traced; the entry is then not stored
    conditions: Mapping[str, str] = field(default_factory=dict)  # as in `Job`
    details: Mapping[str, str] = field(default_factory=dict)
    variant: str = ""  # tells apart several results of one job, such as graphs with other guards
    is_host_code: bool = False
    has_data: bool = False  # the compiler has built some of the program's arrays into it
    failed: bool = False  # a cached compile error, which has no files
    lowered_names: Mapping[str, str] = field(default_factory=dict)
    log: str = ""
    report: str = ""  # ptxas's resource report, or the hint for a compile error
    stdout: str = ""  # what the compiler printed, apart from its log
    stderr: str = ""
    unset_variables: tuple[str, ...] = ()  # those that the compiler read and found unset
    clock_macros: tuple[str, ...] = ()  # which of `__DATE__` and `__TIME__` it uses
    clock: Clock = field(default_factory=Clock)  # the time that they show

    @classmethod
    def of(cls, job: Job, includes: Includes | None, seconds: float, **more: Any) -> Self:
        """Return the head for what a job has just made in `seconds`, with `more` fields."""
        request = job.request
        parts = tuple((name, part.request.digest, output) for name, part, output in job.parts)
        how = (more.pop("pch", False), more.pop("speculative", False), parts)
        return cls(
            request_digest=request.digest,
            source_digest=request.source_digest,
            name=job.name,
            defines=job.defines or " ".join(request.defines),
            arch=request.arch,
            emit=request.emit,
            compiler=job.compiler.identity,
            tool=job.compiler.tool,
            built=Provenance(job.context, os.uname().nodename, time.time(), seconds, *how),
            includes_digest="" if includes is None else includes.digest,
            conditions=job.conditions,
            details=job.details,
            is_host_code=job.is_host_code,
            **more,
        )


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)  # entries compare by their heads
class Entry(Head):
    """What a compiler or a framework has made for a request, and what that depends on."""

    bucket: ClassVar[str] = BUCKET
    files: Mapping[str, bytes]  # by relative path; may raise DamagedError
    load_inputs: Callable[[], Inputs]
    file: Blob  # the encoded entry

    @property
    def head(self) -> Head:
        return Head(**{each.name: getattr(self, each.name) for each in fields(Head)})

    @property
    def is_old(self) -> bool:
        """Whether it is in an old format. store/old_formats says whether it can be trusted."""
        return self.bucket != BUCKET

    @property
    def verdict(self) -> Verdict:
        return Verdict.FAILED if self.failed else Verdict.COMPILED

    @cached
    def key(self) -> str:
        """The entry's name. It ends in `key_ending`, so a lookup can choose files by name."""
        ending = key_ending(self.request_digest, self.conditions)
        made = {"compiler": self.compiler, "includes": self.includes_digest}
        result = {"variant": self.variant, "verdict": self.verdict}
        return digest_of([("ending", ending), *made.items(), *result.items()])[:32] + ending

    @cached
    def binary(self) -> bytes:
        """The main output, which is the file that is named as `emit`. Empty if there is none."""
        return self.files.get(self.emit, b"")

    @cached
    def inputs(self) -> Inputs:
        """The inputs, unpacked on first use, as most hits need none. May raise DamagedError."""
        return self.load_inputs()

    def output(self, kind: str = "") -> bytes:
        """Return `binary` if `kind` is empty, or else the file of that name (b"" if none)."""
        return self.files.get(kind, b"") if kind else self.binary

    def compile_error(self, name: str, log: str) -> SourceError:
        """Return the exception for this failed compile, with the caller's kernel name and log."""
        return SourceError(f"{name} failed to compile", log, self.report)
