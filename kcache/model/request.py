"""A `Job` and its parts: the `Request`, its `IncludeContext` and the `Compiler` to use."""

import binascii
import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from kcache.util import text
from kcache.util.cached import cached

# Nothing can exist below /dev/null, so a source that is named there has no headers beside it.
NO_FOLDER = "/dev/null/string"
UNNAMED = f"{NO_FOLDER}/kernel.cu"

# Files, manifests and `kcache.load` compile as CuPy does with NVRTC, so that programs hit their
# entries.
DEFAULT_CLIENT, DEFAULT_TOOL = "cupy", "nvrtc"
TRITON = "triton"  # the name of a tool, and of the client that uses it
COMMAND, COMMANDS = "command", "commands"  # the tool and the client for nvcc and gcc as processes
FOLDER = "folder"  # the client and the kind of an entry that holds a library's cache folder
HOST = "host"  # the target of code that is for no GPU
HASHED = "sha:"  # starts a condition or a detail that is only a hash, and so not worth showing


def digest_of(labelled_values: Iterable[tuple[str, str]]) -> str:
    """Return the SHA-256 of labelled fields. Length prefixes keep the encoding unambiguous."""
    labelled = [
        f"{label} {len(value if value.isascii() else text.encode(value))}\n{value}"
        for label, value in labelled_values
    ]
    return hashlib.sha256(text.encode("".join(labelled))).hexdigest()


def content_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def hashed(detail: str) -> str:
    return HASHED + content_digest(detail.encode(errors="replace"))[:16]


@dataclass(frozen=True)
class Request:
    """Everything that determines a binary, except the compiler and the files that it reads."""

    source: str
    options: tuple[str, ...]
    arch: str
    emit: str
    name_expressions: tuple[str, ...] = ()
    headers: tuple[tuple[str, str], ...] = ()  # in-memory headers: name and text
    paths: tuple[str, ...] = ()  # the include context's paths, if debug information embeds them
    binaries: tuple[tuple[str, bytes], ...] = ()  # inputs that are not text: name and content
    # The framework that makes this itself, if no tool can. `source` is then that framework's key.
    framework: str = ""

    @cached
    def digest(self) -> str:
        if self.framework:  # whose key covers the target
            return digest_of(
                [("client", self.framework), ("kind", self.emit), ("key", self.source)]
            )
        # A binary is hashed as a header whose name starts with a slash, unlike any real one's.
        headers = (*self.headers, *((f"/{name}", data) for name, data in self._in_base64()))
        return digest_of(
            [
                ("source", self.source),
                *(("option", option) for option in self.options),
                ("arch", self.arch),
                ("emit", self.emit),
                *(("name-expression", name) for name in self.name_expressions),
                *(("header", part) for header in headers for part in header),
                *(("path", path) for path in self.paths),
            ]
        )

    @cached
    def source_digest(self) -> str:
        return content_digest(text.encode(self.source))

    @property
    def defines(self) -> tuple[str, ...]:
        return tuple(option[2:] for option in self.options if option.startswith("-D"))

    def _in_base64(self) -> list[tuple[str, str]]:
        return [(name, binascii.b2a_base64(data).decode()) for name, data in self.binaries]

    def to_json(self) -> dict[str, Any]:
        return {x.name: getattr(self, x.name) for x in fields(self)} | {
            "binaries": self._in_base64()
        }

    @classmethod
    def from_json(cls, given: Mapping[str, Any]) -> "Request":
        return cls(
            given["source"],
            tuple(given["options"]),
            given["arch"],
            given["emit"],
            tuple(given["name_expressions"]),
            tuple((name, content) for name, content in given["headers"]),
            tuple(given["paths"]),
            tuple((name, binascii.a2b_base64(data)) for name, data in given["binaries"]),
            given.get("framework", ""),
        )


class SourceVersion(NamedTuple):
    """The version of a package that requested a kernel, or the digest of a kernel's source file."""

    kind: Literal["package", "file"]
    path: str  # for a package, INSTALL_FOLDER/NAME
    version: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class IncludeContext(NamedTuple):
    """Where a request comes from, and where its includes are looked for.

    Paths are absolute, except in `line`, `library` and the program's side of `spellings`.
    """

    file: str = ""  # empty for a string
    search: tuple[str, ...] = ()  # the -I folders, in order
    toolkit: tuple[str, ...] = ()  # the folders in `search` with the client's and CUDA's headers
    cwd: str = ""  # set only if the compiler may look there
    line: str = ""  # the path in a leading #line
    name: str = ""  # the path that the caller gave a string source; it need not exist
    packages: tuple[str, ...] = ()  # the other -I folders that belong to installed packages
    versions: tuple[SourceVersion, ...] = ()
    tool: str = DEFAULT_TOOL
    client: str = DEFAULT_CLIENT  # or the library that called the compiler, such as torch
    library: str = ""  # the compiler that a native client loaded, as a recording names it
    # Pairs of an absolute path and the program's spelling of it, for the source, the folders and a
    # link's files. The compiler gets the spellings, since `__FILE__` and its log repeat them.
    spellings: tuple[tuple[str, str], ...] = ()
    spelled_from: str = ""  # the working directory, if any spelling is relative
    # For a request in Triton's IR: the source files that its locations refer to by number.
    files: tuple[str, ...] = ()
    output: str = ""  # the file that a command writes, as it names that

    @property
    def is_native(self) -> bool:
        """Whether the program brings its own compiler, such as Triton, and does not use CuPy's."""
        return bool(self.library)

    def spelled(self, path: str) -> str:
        """Return how the caller wrote the absolute `path`, or `path` itself if that is unknown."""
        return next((given for absolute, given in self.spellings if absolute == path), path)

    def with_spellings(self, given: Iterable[str], cwd: str) -> "IncludeContext":
        """Return a copy with `spellings` set to the paths `given`, which start from `cwd`."""
        first = {text.absolute(path, cwd): path for path in reversed(list(given))}
        pairs = tuple(sorted(x for x in first.items() if x[0] != x[1] or x[0] == self.name))
        spelled_from = cwd if any(not path.startswith("/") for _, path in pairs) else ""
        return self._replace(spellings=pairs, spelled_from=spelled_from)

    @property
    def origin(self) -> str:
        """The source's absolute path, real or made up. Quoted includes are searched beside it."""
        return self.file or self.name or UNNAMED

    @property
    def display_name(self) -> str:
        """`origin` as it appears in `__FILE__` and in the log, unless a `#line` overrides it."""
        if self.file or self.origin in dict(self.spellings):
            return self.spelled(self.origin)
        return self.origin.removeprefix(f"{NO_FOLDER}/").removeprefix(f"{self.cwd or NO_FOLDER}/")

    @property
    def file_macro(self) -> str:
        """The value of `__FILE__` in the source."""
        return self.line or self.display_name

    @property
    def is_renamed(self) -> bool:
        """Whether a `#line` gives the source a different name than it is compiled under."""
        return self.file_macro != self.display_name

    @property
    def own_folders(self) -> tuple[str, ...]:
        return tuple(folder for folder in self.search if folder not in self.toolkit)

    @property
    def toolkit_prefixes(self) -> tuple[str, ...]:
        """The path prefixes of toolkit and package headers.

        Such headers are rechecked by their status, and entries keep no copies of them.
        """
        return _as_prefixes(self.toolkit + self.packages)

    def with_folders(self, moves: Mapping[str, str]) -> "IncludeContext":
        search, toolkit, packages = (
            tuple(moves.get(folder, folder) for folder in folders)
            for folders in (self.search, self.toolkit, self.packages)
        )
        return self._replace(search=search, toolkit=toolkit, packages=packages)

    @classmethod
    def from_json(cls, values: Iterable[Any]) -> "IncludeContext":
        """Restore a context from the array that `json.dumps` has made of it."""
        given: list[Any] = [tuple(each) if isinstance(each, list) else each for each in values]
        context = cls(*given)
        return context._replace(
            versions=_source_versions(*map(tuple, context.versions)),
            spellings=tuple((path, given) for path, given in context.spellings),
        )


@lru_cache(64)  # a program's entries mostly have the same versions
def _source_versions(*rows: tuple[str, ...]) -> tuple[SourceVersion, ...]:
    return tuple(SourceVersion._make(map(str, row)) for row in rows)


@lru_cache(64)  # called for each of a kernel's hundreds of headers
def _as_prefixes(folders: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{folder}/" for folder in folders)


class Compiler(NamedTuple):
    """One exact build of a tool, and where it is installed."""

    tool: str  # the name of its folder in `tools/`; empty for a framework that kcache can't run
    path: str
    identity: str  # part of each key, such as "NVRTC 12.9.86 (build 1f0c...)"
    missing: str = ""  # the remedy, if it is not installed; `identity` is then empty or partial
    variables: str = ""  # the environment variables that a library is loaded with, in shell syntax
    builtins: str = ""  # the path of NVRTC's companion library, if a program has chosen it

    @classmethod
    def absent(cls, tool: str, remedy: str) -> "Compiler":
        """Return a placeholder for a compiler that is not installed. `remedy` is the error to show.

        The placeholder can't compile, but entries from any build of the tool match it.
        """
        return cls(tool, "", "", remedy)

    @property
    def name(self) -> str:
        return short_name(self.identity)

    def matches(self, tool: str, identity: str) -> bool:
        """Return whether an entry with this tool and identity counts as built by this compiler.

        A compiler that is not installed accepts any build of its tool whose identity contains its
        own, which is usually empty.
        """
        if self.missing:
            return tool == self.tool and self.identity in identity
        return identity == self.identity


def short_name(identity: str) -> str:
    """Return a compiler's identity without the build id."""
    return identity.partition(" (")[0]


class Hints(NamedTuple):
    """A client's knowledge of its kernels, to speed up compiles and explain misses. In no key."""

    toolkit_headers: str = ""  # a pattern for the names of headers that no typedef affects
    declared_types: tuple[tuple[str, str], ...] = ()  # a header, and a type that it declares
    late_macros: tuple[str, ...] = ()  # -D macros that are meant for the source, not its headers
    slow_headers: str = ""  # a pattern for the names of headers that take about a second to parse
    family_header: str = ""  # a header whose use suggests that many similar kernels will follow
    generated_start: str = ""  # the text at the start of every source that the client generates
    variant_suffix: str = "$"  # a pattern for the type and shape suffix of a generated name
    # How generated kernels differ, to explain misses. Each row is a pattern that captures a value,
    # the new value that matters (empty for any), and the cause to report.
    traits: tuple[tuple[str, str, str], ...] = ()
    # Rows of (module, source, options). A program that has imported the module is likely to need
    # the source's slow includes, compiled with these options.
    pch_seeds: tuple[tuple[str, str, tuple[str, ...]], ...] = ()


class Part(NamedTuple):
    """One input of a link, and the job that compiles it."""

    input: str  # its name among the request's binaries
    job: "Job"
    output: str = ""  # the kind of output to link; empty for the job's main output


class Clock(NamedTuple):
    """The time that `__DATE__` and `__TIME__` show."""

    seconds: int = 0  # the local time, counted as if it were UTC
    is_fixed: bool = False  # by SOURCE_DATE_EPOCH


class Job(NamedTuple):
    """Everything needed to look a kernel up, or to compile it in another process."""

    request: Request
    context: IncludeContext
    name: str  # for display only; not part of the key
    compiler: Compiler
    hints: Hints = Hints()
    parts: tuple[Part, ...] = ()  # the jobs behind a link's inputs, to relink for another target
    seconds: float = 0  # how long an earlier compile of it took, if known; only for scheduling
    clock: Clock | None = None  # None stands for the caller's, at the moment of each use
    is_host_code: bool = False
    conditions: Mapping[str, str] = {}  # what a result depends on, but the request leaves out
    # For a framework's request: the parts of its key, to explain a miss, and its specialization. A
    # command's details are the `megabytes` of memory that it takes.
    details: Mapping[str, str] = {}
    defines: str = ""
    # For a command: its variables, if they are known, and the text of the files that a recording
    # has brought, by path. The path of a folder ends in a slash.
    environment: Mapping[str, str] | None = None
    generated: Mapping[str, str] = {}

    @property
    def is_generated(self) -> bool:
        start = self.hints.generated_start
        return bool(start) and not self.context.file and self.request.source.startswith(start)

    def with_versions(self, *versions: SourceVersion) -> "Job":
        return self._replace(context=self.context._replace(versions=versions)) if versions else self

    def with_seconds(self, seconds: float) -> "Job":
        """Return the job with the larger of its own `seconds` and these."""
        return self._replace(seconds=max(self.seconds, seconds))

    def with_inputs(self, made: Mapping[str, bytes]) -> "Job":
        """Return this link job with the binaries in `made` replacing its inputs of the same names.

        Until a part is compiled, its input holds only a placeholder.
        """
        binaries = tuple((name, made.get(name, data)) for name, data in self.request.binaries)
        return self._replace(request=replace(self.request, binaries=binaries))


_KERNEL_NAME = re.compile(r"__global__\s+(?:\w+\s+|__\w+\s*\([^)]*\)\s*){0,16}?(?!__)(\w+)\s*\(")


def first_kernel(source: str) -> str:
    """Return the name of the first `__global__` function, or "kernel" if none is found."""
    match = _KERNEL_NAME.search(source)
    return match[1] if match else "kernel"
