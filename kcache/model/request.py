"""What is asked for (`Request`), from where (`Site`), and the two together (`Job`)."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from kcache.support import text
from kcache.support.errors import UsageError
from kcache.tools.nvrtc import options as nvrtc_options

# Nothing can exist below /dev/null, so a source that is named there has no headers beside it.
NO_FOLDER = "/dev/null/string"
UNNAMED = f"{NO_FOLDER}/kernel.cu"

_LEADING_LINE = re.compile(
    r'[ \t\n]*#[ \t]*line[ \t]+([1-9][0-9]{0,8})[ \t]+"((?:[^"\\\n]|\\.)++)"[ \t]*\n'
)
_INCLUDES_ITSELF = re.compile(r"include\w*[\s(]*__FILE__")


def digest_of(fields: Iterable[tuple[str, str]]) -> str:
    """SHA-256 over labelled, length-prefixed fields, so that no two lists run together."""
    sha = hashlib.sha256()
    for label, value in fields:
        data = text.encode(value)
        sha.update(b"%s %d\n" % (label.encode(), len(data)))
        sha.update(data)
    return sha.hexdigest()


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

    @cached_property
    def digest(self) -> str:
        return digest_of(
            [
                ("source", self.source),
                *(("option", option) for option in self.options),
                ("arch", self.arch),
                ("emit", self.emit),
                *(("name-expression", name) for name in self.name_expressions),
                *(("header", part) for header in self.headers for part in header),
                *(("path", path) for path in self.paths),
            ]
        )

    @cached_property
    def source_digest(self) -> str:
        return content_digest(text.encode(self.source))

    @property
    def is_relocatable(self) -> bool:
        return _is_relocatable(self.options, self.emit)

    @property
    def defines(self) -> tuple[str, ...]:
        return tuple(option[2:] for option in self.options if option.startswith("-D"))

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Request":
        return cls(
            fields["source"],
            tuple(fields["options"]),
            fields["arch"],
            fields["emit"],
            tuple(fields["name_expressions"]),
            tuple((name, content) for name, content in fields["headers"]),
            tuple(fields["paths"]),
        )


class Site(NamedTuple):
    """Where a request's includes are looked for. All paths but `line` are absolute."""

    file: str = ""  # empty for a string
    search: tuple[str, ...] = ()  # the -I folders, in order
    toolkit: tuple[str, ...] = ()  # those of them that are CuPy's or CUDA's
    cwd: str = ""  # set only if the compiler may look there
    line: str = ""  # the path in a leading #line
    name: str = ""  # the path that its caller gave a string, which need not exist

    @property
    def origin(self) -> str:
        """What NVRTC is told that the source is called. Quoted includes start beside it."""
        return self.file or self.name or UNNAMED

    @property
    def shown_origin(self) -> str:
        """The origin as `__FILE__` and the log give it."""
        if self.file:
            return self.file
        return self.origin.removeprefix(f"{NO_FOLDER}/").removeprefix(f"{self.cwd or NO_FOLDER}/")

    @property
    def own_folders(self) -> tuple[str, ...]:
        return tuple(folder for folder in self.search if folder not in self.toolkit)

    @property
    def toolkit_prefixes(self) -> tuple[str, ...]:
        return tuple(f"{folder}/" for folder in self.toolkit)

    def to_row(self) -> tuple[object, ...]:
        """For the index. With no name, it is the row that release 0.1.0 reads."""
        return self if self.name else self[:-1]

    @classmethod
    def from_row(cls, row: Iterable[Any]) -> "Site":
        return cls.from_json(dict(zip(cls._fields, row, strict=False)))

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Site":
        search, toolkit = tuple(fields["search"]), tuple(fields["toolkit"])
        return cls(
            fields["file"], search, toolkit, fields["cwd"], fields["line"], fields.get("name", "")
        )


class Job(NamedTuple):
    request: Request
    site: Site
    name: str

    @classmethod
    def of(
        cls,
        source: str,
        options: tuple[str, ...],
        arch: str,
        emit: str,
        site: Site,
        name: str,
        name_expressions: Iterable[str] = (),
        headers: Mapping[str, str] | None = None,
    ) -> "Job":
        """Bring a call into canonical form. `options` come from `options.parse`."""
        source, line = _canonical(source, name)
        in_memory = sorted((k, text.canonical_string(v, k)) for k, v in (headers or {}).items())
        if any(key.startswith("/") for key, _ in in_memory):
            raise UsageError("an in-memory header needs a relative name, such as 'config.h'")
        expressions = tuple(sorted(set(name_expressions)))
        places = (site.origin, site.cwd, site.line, *site.search)
        words = "".join((*options, *expressions, *places, *dict(in_memory)))
        if b"\0" in text.checked(words, f"an option, name or folder given for {name}"):
            raise UsageError(f"a name or folder given for {name} holds a NUL character")
        if emit == "ltoir":  # which implies this option
            options = tuple(option for option in options if option != nvrtc_options.LTO)
        site = site._replace(
            line=line or site.line,
            cwd=site.cwd if in_memory or _may_use_cwd(options, site) else "",
        )
        if _is_relocatable(options, emit) and not (site.file or site.name):
            # Modules that are linked together need names of their own, as CuPy gives them.
            unique = digest_of(("name", part) for part in (source, *options))[:16]
            site = site._replace(name=f"{NO_FOLDER}/{unique}.cu")
        debug = nvrtc_options.embeds_paths(options)
        paths = (site.file or site.name, site.line, site.cwd, *site.search) if debug else ()
        request = Request(source, options, arch, emit, expressions, tuple(in_memory), paths)
        return cls(request, site, name)

    def to_json(self) -> dict[str, Any]:
        return {"request": self.request.to_json(), "site": self.site._asdict(), "name": self.name}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Job":
        request = Request.from_json(fields["request"])
        return cls(request, Site.from_json(fields["site"]), fields["name"])


@lru_cache(2)  # so that the cells of a matrix share one copy of their source
def _canonical(source: str, name: str) -> tuple[str, str]:
    return without_line_path(text.canonical_string(source, name))


def _is_relocatable(options: tuple[str, ...], emit: str) -> bool:
    return emit == "ltoir" or nvrtc_options.RELOCATABLE in options


def _may_use_cwd(options: tuple[str, ...], site: Site) -> bool:
    """A pre-include looks there, an unknown option might, and a relative name starts there."""
    return (
        bool(nvrtc_options.values(options, "--pre-include"))
        or not all(map(nvrtc_options.is_recordable, options))
        or site.name.startswith(f"{site.cwd}/")
    )


def without_line_path(source: str) -> tuple[str, str]:
    """The source less the path in its leading `#line`, and that path."""
    if not (match := _LEADING_LINE.match(source)) or _includes_itself(source):
        return source, ""
    number, rest = int(match[1]), source[match.end() :]
    return (rest if number == 1 else f"#line {number}\n{rest}"), match[2]


def line_directive(site: Site, source: str) -> str:
    """What to put before a source, to give it the path that its caller knows it by."""
    if site.line:
        return f'#line 1 "{site.line}"\n'
    if site.shown_origin == site.origin or _includes_itself(source):
        return ""
    escaped = re.sub(r'["\\]', r"\\\g<0>", site.shown_origin).replace("\n", "\\n")
    return f'#line 1 "{escaped}"\n'


def _includes_itself(source: str) -> bool:
    return "__FILE__" in source and bool(_INCLUDES_ITSELF.search(source))
