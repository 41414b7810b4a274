"""What is asked for (`Request`), from where (`Site`), and the two together (`Job`)."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from kcache import options as nvrtc_options
from kcache import text
from kcache.errors import UsageError

_LEADING_LINE = re.compile(r'\s*#[ \t]*line[ \t]+(\d+)[ \t]+"([^"\n]*)"[ \t]*\n')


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
    cwd: str = ""  # set only if a --pre-include looks there
    line: str = ""  # the path in a leading #line

    @property
    def own_folders(self) -> tuple[str, ...]:
        return tuple(folder for folder in self.search if folder not in self.toolkit)

    @property
    def toolkit_prefixes(self) -> tuple[str, ...]:
        return tuple(f"{folder}/" for folder in self.toolkit)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Site":
        search, toolkit = tuple(fields["search"]), tuple(fields["toolkit"])
        return cls(fields["file"], search, toolkit, fields["cwd"], fields["line"])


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
        source, line = without_line_path(_canonical(source, name))
        site = site._replace(
            line=line or site.line,
            cwd=site.cwd if nvrtc_options.values(options, "--pre-include") else "",
        )
        in_memory = sorted((key, _canonical(value, key)) for key, value in (headers or {}).items())
        if any(key.startswith("/") for key, _ in in_memory):
            raise UsageError("an in-memory header needs a relative name, such as 'config.h'")
        expressions = tuple(sorted(set(name_expressions)))
        if any("\0" in word for word in (*expressions, *site.search, *dict(in_memory))):
            raise UsageError(f"a name or folder given for {name} holds a NUL character")
        if emit == "ltoir":  # which implies this option
            options = tuple(option for option in options if option != "--dlink-time-opt")
        debug = nvrtc_options.embeds_paths(options)
        paths = (site.file, site.line, site.cwd, *site.search) if debug else ()
        request = Request(source, options, arch, emit, expressions, tuple(in_memory), paths)
        return cls(request, site, name)

    def to_json(self) -> dict[str, Any]:
        return {"request": self.request.to_json(), "site": self.site._asdict(), "name": self.name}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Job":
        request = Request.from_json(fields["request"])
        return cls(request, Site.from_json(fields["site"]), fields["name"])


def _canonical(source: str, name: str) -> str:
    try:
        return text.decode(text.canonical(text.encode(source), name))
    except UnicodeError as error:
        raise UsageError(f"{name} is not valid Unicode: {error}") from None


def without_line_path(source: str) -> tuple[str, str]:
    """The source less the path in its leading `#line`, and that path."""
    if not (match := _LEADING_LINE.match(source)):
        return source, ""
    number, rest = int(match[1][:12]), source[match.end() :]
    return (rest if number == 1 else f"#line {number}\n{rest}"), match[2]


def line_directive(path: str) -> str:
    """What to put before a source to give it back the path that `without_line_path` took."""
    return f'#line 1 "{path}"\n' if path else ""
