"""Which part of a job can be precompiled, and which jobs can share it."""

import json
import re
from typing import NamedTuple

from kcache.model.request import Job, Request, Site, digest_of, line_directive
from kcache.tools.includes import folder_of

# CuPy builds a CUB reduction with each of these in turn. They are meant for its own text alone.
PASS_MACROS = ("FIRST_PASS", "SECOND_PASS")

# A backslash or its trigraph may join a line to the next, so comments with either are not skipped.
# The repeats are possessive because the others take memory for each character.
_BLANK = re.compile(r"[ \t]*(?://(?:[^\\?]++|\?(?!\?/))*+)?")
_BANNER = re.compile(r"[ \t\n]*/\*(?:[^\\?*]++|\?(?!\?/)|\*(?!/))*+\*/[ \t]*\n")
_INCLUDE = re.compile(rf'[ \t]*#[ \t]*include[ \t]*(<[^>]+>|"[^"]+"){_BLANK.pattern}')
_TYPEDEF = re.compile(r"[ \t]*typedef ([\w :<>,]+) (\w+);[ \t]*", re.ASCII)
_TOOLKIT_NAME = re.compile(r"cupy/|cub/|thrust/|cuda[/_]|cooperative_groups")
_BUILT_IN = "bool char short int long signed unsigned float double size_t ptrdiff_t"
_DECLARED_BY = {"cupy/complex.cuh": ("thrust", "complex"), "cupy/float16.cuh": ("float16",)}
_GENERATED_START = "".join(
    f"#include <cupy/{name}.cuh>\n" for name in ("complex", "carray", "atomics")
)
_LINES_SCANNED = 200
_SLOW_HEADERS = (  # with the seconds that they take
    (r"cub/", 1.6),
    (r"thrust/|cuda/std/|cooperative_groups|cupy/cuda_workaround", 1.0),
)


class Split(NamedTuple):
    """A request as its leading includes and the rest, in which every line keeps its number."""

    prefix: str
    rest: str
    options: tuple[str, ...]  # for both parts
    hoisted_over: frozenset[str]  # the words of any typedefs that an include was moved above
    deferred: str  # a macro that was taken out of the options, to be defined after the prefix

    def joined(self, site: Site) -> str:
        definition = f"#define {self.deferred} 1\n#line 1\n" if self.deferred else ""
        return f"{self.prefix}#line 1\n{definition}{line_directive(site, self.rest)}{self.rest}"


def split(request: Request) -> Split:
    lines = request.source.split("\n", _LINES_SCANNED)
    may_reorder = not request.headers  # an in-memory header could pose as the toolkit's
    # CuPy puts typedefs before a kernel's preamble. None may come to rest on a later include.
    types = set(_BUILT_IN.split()) - {re.split("[=(]", macro)[0] for macro in request.defines}
    includes: list[str] = []
    typedef_words: set[str] = set()
    hoisted_over: frozenset[str] = frozenset()
    banner = _BANNER.match(request.source)
    for number in range(banner[0].count("\n") if banner else 0, min(len(lines), _LINES_SCANNED)):
        line = lines[number]
        if match := _INCLUDE.fullmatch(line):
            name = match[1][1:-1]
            may_reorder = may_reorder and bool(_TOOLKIT_NAME.match(name))
            if typedef_words and not may_reorder:
                break
            includes.append(f"#include {match[1]}\n")
            lines[number] = ""
            types.update(_DECLARED_BY.get(name, ()))
            hoisted_over = frozenset(typedef_words)
        elif may_reorder and (match := _TYPEDEF.fullmatch(line)):
            if not types.issuperset(words := re.findall(r"\w+", match[1])):
                break
            types.add(match[2])
            typedef_words.update(words, [match[2]])
        elif not _BLANK.fullmatch(line):
            break
    kept, deferred = _without_pass(request.options) if may_reorder else (request.options, "")
    return Split("".join(includes), "\n".join(lines), kept, hoisted_over, deferred)


def _without_pass(given: tuple[str, ...]) -> tuple[tuple[str, ...], str]:
    for macro in PASS_MACROS:
        if [option for option in given if macro in option] == [f"-D{macro}=1"]:
            return tuple(option for option in given if macro not in option), macro
    return given, ""


def group(job: Job) -> str:
    """Equal for jobs that can use one precompiled header; empty if the job can use none."""
    request, site = job.request, job.site
    parts = split(request)
    has_own_say = any("pch" in option or "pre-include" in option for option in _flags(request))
    if not parts.prefix or request.paths or has_own_say:
        return ""
    shared = (parts.prefix, parts.options, request.arch, request.emit, request.headers, site.search)
    return digest_of([("group", json.dumps([shared, folder_of(site.origin), site.cwd]))])[:16]


def _flags(request: Request) -> list[str]:
    return [option for option in request.options if not option.startswith(("-D", "-U"))]


def has_siblings(job: Job) -> bool:
    """Kernels over CuPy's arrays come in families: one for each operation, type and rank."""
    return "cupy/carray.cuh" in split(job.request).prefix


def is_generated(job: Job) -> bool:
    """CuPy starts each kernel that it writes with the same includes."""
    return not job.site.file and job.request.source.startswith(_GENERATED_START)


def parse_seconds(source: str) -> float:
    """A guess at the time that a source's headers take, good enough to put compiles in order."""
    slow = (s for names, s in _SLOW_HEADERS if re.search(rf"#\s*include\s*.(?:{names})", source))
    return 0.1 + next(slow, 0)
