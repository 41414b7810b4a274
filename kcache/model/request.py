"""What is asked for (`Request`), from where (`Site`) and of whom (`Compiler`): a `Job`."""

import binascii
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from kcache.util import text
from kcache.util.cached import cached

# Nothing can exist below /dev/null, so a source that is named there has no headers beside it.
NO_FOLDER = "/dev/null/string"
UNNAMED = f"{NO_FOLDER}/kernel.cu"

# Files, manifests and `kcache.load` compile as CuPy does with NVRTC, so that programs hit their
# entries. Release 0.1.0 knew no other client or tool, so the file formats leave these names out.
DEFAULT_CLIENT, DEFAULT_TOOL = "cupy", "nvrtc"


def digest_of(fields: Iterable[tuple[str, str]]) -> str:
    """SHA-256 over labelled, length-prefixed fields, so that no two lists run together."""
    labelled = [
        f"{label} {len(value if value.isascii() else text.encode(value))}\n{value}"
        for label, value in fields
    ]
    return hashlib.sha256(text.encode("".join(labelled))).hexdigest()


def content_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@dataclass(frozen=True)
class Request:
    """Everything that decides a binary, except the compiler and the files that it reads."""

    source: str
    options: tuple[str, ...]
    arch: str
    emit: str
    name_expressions: tuple[str, ...] = ()
    headers: tuple[tuple[str, str], ...] = ()  # in memory: name and text
    paths: tuple[str, ...] = ()  # the site's, where debug information holds them
    binaries: tuple[tuple[str, bytes], ...] = ()  # inputs that are not text: name and content

    @cached
    def digest(self) -> str:
        return digest_of(
            [
                ("source", self.source),
                *(("option", option) for option in self.options),
                ("arch", self.arch),
                ("emit", self.emit),
                *(("name-expression", name) for name in self.name_expressions),
                *(("header", part) for header in self._in_memory() for part in header),
                *(("path", path) for path in self.paths),
            ]
        )

    @cached
    def source_digest(self) -> str:
        return content_digest(text.encode(self.source))

    @property
    def defines(self) -> tuple[str, ...]:
        return tuple(option[2:] for option in self.options if option.startswith("-D"))

    def _in_memory(self) -> tuple[tuple[str, str], ...]:
        """Binaries are hashed and stored as headers, so that release 0.1.0 finds no damage.

        They are in Base64, under names that start with a slash, which no real header's does.
        """
        encoded = ((f"/{k}", binascii.b2a_base64(v).decode()) for k, v in self.binaries)
        return (*self.headers, *encoded)

    def to_json(self) -> dict[str, Any]:
        names = ("source", "options", "arch", "emit", "name_expressions")
        fields = {name: getattr(self, name) for name in names}
        return fields | {"headers": self._in_memory(), "paths": self.paths}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Request":
        return cls(
            fields["source"],
            tuple(fields["options"]),
            fields["arch"],
            fields["emit"],
            tuple(fields["name_expressions"]),
            tuple((k, v) for k, v in fields["headers"] if k[:1] != "/"),
            tuple(fields["paths"]),
            tuple((k[1:], binascii.a2b_base64(v)) for k, v in fields["headers"] if k[:1] == "/"),
        )


class SourceVersion(NamedTuple):
    """The version of a package that asked for a kernel, or the digest of a file that it names."""

    kind: Literal["package", "file"]
    path: str  # for a package, the folder that it is installed in and then its name
    version: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class IncludeContext(NamedTuple):
    """Where a request comes from, and where its includes are looked for.

    All paths but `line` are absolute.
    """

    file: str = ""  # empty for a string
    search: tuple[str, ...] = ()  # the -I folders, in order
    toolkit: tuple[str, ...] = ()  # those of them that the client adds: its own headers, and CUDA's
    cwd: str = ""  # set only if the compiler may look there
    line: str = ""  # the path in a leading #line
    name: str = ""  # the path that its caller gave a string, which need not exist
    packages: tuple[str, ...] = ()  # the other -I folders that belong to installed packages
    versions: tuple[SourceVersion, ...] = ()
    tool: str = DEFAULT_TOOL
    client: str = DEFAULT_CLIENT  # or the library that called the compiler by itself, such as torch
    library: str = ""  # the compiler library that such a client had loaded, as a recording names it
    # The source's name, the folders and a link's files as a program wrote them, each after its
    # absolute path. The compiler is given these, since `__FILE__` and its log repeat them.
    spellings: tuple[tuple[str, str], ...] = ()
    spelled_from: str = ""  # the working directory, if any of them is relative

    @property
    def is_native(self) -> bool:
        """Whether a program called the compiler by itself, and the C library caught that call."""
        return bool(self.library)

    def spelled(self, path: str) -> str:
        return next((given for absolute, given in self.spellings if absolute == path), path)

    def with_spellings(self, given: Iterable[str], cwd: str) -> "IncludeContext":
        """Return the site with the ways in which its caller wrote these paths."""
        first = {text.absolute(path, cwd): path for path in reversed(list(given))}
        pairs = tuple(sorted(x for x in first.items() if x[0] != x[1] or x[0] == self.name))
        spelled_from = cwd if any(not path.startswith("/") for _, path in pairs) else ""
        return self._replace(spellings=pairs, spelled_from=spelled_from)

    @property
    def origin(self) -> str:
        """What the compiler is told that the source is called. Quoted includes start beside it."""
        return self.file or self.name or UNNAMED

    @property
    def shown_origin(self) -> str:
        """The origin as `__FILE__` and the log give it."""
        if self.file or self.origin in dict(self.spellings):
            return self.spelled(self.origin)
        return self.origin.removeprefix(f"{NO_FOLDER}/").removeprefix(f"{self.cwd or NO_FOLDER}/")

    @property
    def called(self) -> str:
        """What `__FILE__` is in the source."""
        return self.line or self.shown_origin

    @property
    def is_renamed(self) -> bool:
        """Whether a `#line` gives the source another name than the one it is compiled under."""
        return self.called != self.shown_origin

    @property
    def own_folders(self) -> tuple[str, ...]:
        return tuple(folder for folder in self.search if folder not in self.toolkit)

    @property
    def toolkit_prefixes(self) -> tuple[str, ...]:
        """Headers here are read once in a process, and entries keep no copies of them."""
        return _as_prefixes(self.toolkit + self.packages)

    def with_folders(self, moves: Mapping[str, str]) -> "IncludeContext":
        search, toolkit, packages = (
            tuple(moves.get(folder, folder) for folder in folders)
            for folders in (self.search, self.toolkit, self.packages)
        )
        return self._replace(search=search, toolkit=toolkit, packages=packages)

    @lru_cache(64)  # noqa: B019 - a program's kernels mostly have the same site
    def as_row(self) -> str:
        """As JSON, for the index. Release 0.1.0 reads it unless it needs more than five fields."""
        values = list(self.to_json().values())
        while len(values) > 5 and not values[-1]:
            values.pop()
        return json.dumps(values)

    def to_json(self) -> dict[str, Any]:
        """Return the fields by the names that entry files have for them."""
        fields = dict(zip(_STORED_NAMES, self, strict=True))
        fields["tool"] = "" if self.tool == DEFAULT_TOOL else self.tool
        fields["client"] = self.client if self.is_native else ""
        return fields

    @classmethod
    def from_row(cls, row: Iterable[Any]) -> "IncludeContext":
        return cls.from_json(dict(zip(_STORED_NAMES, row, strict=False)))

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "IncludeContext":
        return cls(
            fields["file"],
            tuple(fields["search"]),
            tuple(fields["toolkit"]),
            fields["cwd"],
            fields["line"],
            fields.get("name", ""),
            tuple(fields.get("packages", ())),
            _source_versions(*map(tuple, fields.get("stamps", ()))),
            str(fields.get("tool") or DEFAULT_TOOL),
            str(fields.get("client") or DEFAULT_CLIENT),
            str(fields.get("library", "")),
            tuple((str(path), str(given)) for path, given in fields.get("spellings", ())),
            str(fields.get("spelled_from", "")),
        )


_STORED_NAMES = ["stamps" if name == "versions" else name for name in IncludeContext._fields]


@lru_cache(64)  # a program's entries mostly have the same ones
def _source_versions(*rows: tuple[str, ...]) -> tuple[SourceVersion, ...]:
    return tuple(SourceVersion._make(map(str, row)) for row in rows)


@lru_cache(64)  # it is asked for each of a kernel's hundreds of headers
def _as_prefixes(folders: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{folder}/" for folder in folders)


class Compiler(NamedTuple):
    """One exact build of a tool, and where it is installed."""

    tool: str  # its folder in `tools/`
    path: str
    identity: str  # which is part of a key, such as "NVRTC 12.9.86 (build 1f0c...)"
    missing: str = ""  # if it is not installed, what to do; `identity` is then at most a part
    variables: str = ""  # that a library is loaded with, written as for a shell
    builtins: str = ""  # the path of NVRTC's companion library, if a program has chosen it

    @classmethod
    def absent(cls, tool: str, remedy: str) -> "Compiler":
        """It can't compile, but the entries of any build of it are its answers."""
        return cls(tool, "", "", remedy)

    @property
    def name(self) -> str:
        return short_name(self.identity)

    def made(self, tool: str, identity: str) -> bool:
        """Whether an entry with these counts as its own."""
        if self.missing:
            return tool == self.tool and self.identity in identity
        return identity == self.identity


def short_name(identity: str) -> str:
    """A compiler's identity without its build id."""
    return identity.partition(" (")[0]


class Hints(NamedTuple):
    """What a client knows of its own kernels. Hints never change a job's result."""

    toolkit_headers: str = ""  # a pattern for the names of headers that no typedef affects
    declared_types: tuple[tuple[str, str], ...] = ()  # a header, and a type that it declares
    late_macros: tuple[str, ...] = ()  # set by -D, and meant for the source's own text alone
    slow_headers: str = ""  # a pattern for the names of those that take about a second
    family_header: str = ""  # kernels that include it come in numbers
    generated_start: str = ""  # how the sources start that the client writes itself
    variant_suffix: str = "$"  # a pattern for what their names gain from types and shapes
    # What they differ in: a pattern for a value, the value that matters (or any), and the cause.
    traits: tuple[tuple[str, str, str], ...] = ()
    # A source with a mark and an option is followed by one with another option, and another word.
    follow_ups: tuple[tuple[str, str, str, str, str], ...] = ()
    # Whoever has imported a module is likely to need some slow includes, with some options.
    pch_seeds: tuple[tuple[str, str, tuple[str, ...]], ...] = ()


class Part(NamedTuple):
    """Where one of a link's inputs comes from."""

    input: str  # its name among the request's binaries
    job: "Job"
    output: str = ""  # its kind, unless it is the one that the job asks for


class Job(NamedTuple):
    """All that it takes to look a kernel up, or to compile it in another process."""

    request: Request
    context: IncludeContext
    name: str  # for people; no input
    compiler: Compiler
    hints: Hints = Hints()
    parts: tuple[Part, ...] = ()  # so that a link can be made again for another target

    @property
    def is_generated(self) -> bool:
        start = self.hints.generated_start
        return bool(start) and not self.context.file and self.request.source.startswith(start)

    def with_versions(self, *versions: SourceVersion) -> "Job":
        return self._replace(context=self.context._replace(versions=versions)) if versions else self

    def with_inputs(self, made: Mapping[str, bytes]) -> "Job":
        """A link whose parts have been built. Until then, their places are empty."""
        binaries = tuple((name, made.get(name, data)) for name, data in self.request.binaries)
        return self._replace(request=replace(self.request, binaries=binaries))


_KERNEL_NAME = re.compile(r"__global__\s+(?:\w+\s+|__\w+\s*\([^)]*\)\s*){0,16}?(?!__)(\w+)\s*\(")


def first_kernel(source: str) -> str:
    match = _KERNEL_NAME.search(source)
    return match[1] if match else "kernel"
