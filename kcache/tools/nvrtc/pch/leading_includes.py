"""Split off a source's leading includes for a PCH, and group the jobs that can share one."""

import json
import re
from typing import NamedTuple

from kcache.model.request import Hints, IncludeContext, Job, Request, digest_of
from kcache.tools.includes.headers import folder_of
from kcache.tools.running import Cost
from kcache.tools.source_paths import line_directive

# A backslash or its trigraph may join a line to the next, so comments with either are not skipped.
# The repeats are possessive because backtracking ones take memory for each character.
_BLANK = re.compile(r"[ \t]*(?://(?:[^\\?]++|\?(?!\?/))*+)?")
_BANNER = re.compile(r"[ \t\n]*/\*(?:[^\\?*]++|\?(?!\?/)|\*(?!/))*+\*/[ \t]*\n")
_INCLUDE = re.compile(rf'[ \t]*#[ \t]*include[ \t]*(<[^>]+>|"[^"]+"){_BLANK.pattern}')
_TYPEDEF = re.compile(r"[ \t]*typedef ([\w :<>,]+) (\w+);[ \t]*", re.ASCII)
_BUILT_IN = "bool char short int long signed unsigned float double size_t ptrdiff_t"
_LINES_SCANNED = 200
_SLOWEST_HEADERS, _SLOW_HEADERS = "cub/", "thrust/|cuda/std/|cooperative_groups"
_BYTES_PER_SECOND = 200_000
_LEAST_SECONDS = 0.05  # what NVRTC takes for the smallest kernel, apart from its headers


class Split(NamedTuple):
    """A request split into its leading includes and the rest, whose lines keep their numbers."""

    prefix: str
    rest: str
    options: tuple[str, ...]  # for both parts
    hoisted_over: frozenset[str]  # the words of any typedefs that an include was moved above
    deferred: str  # a macro that was taken out of the options, to be defined after the prefix

    @property
    def pch_source(self) -> str:
        """The prefix, followed by the pragma that ends a precompiled header."""
        return f"{self.prefix}#pragma nv_hdrstop\n"

    def joined(self, context: IncludeContext) -> str:
        """Return the whole source to compile, with the rest's line numbers and name restored."""
        definition = f"#define {self.deferred} 1\n#line 1\n" if self.deferred else ""
        return f"{self.pch_source}#line 1\n{definition}{line_directive(context)}{self.rest}"


def split(request: Request, hints: Hints) -> Split:
    lines = request.source.split("\n", _LINES_SCANNED)
    may_reorder = not request.headers  # an in-memory header could pose as the toolkit's
    # An include may be moved above a typedef only if the typedef does not need that include.
    # So each typedef must be made of types that are known by then.
    types = set(_BUILT_IN.split()) - {re.split("[=(]", macro)[0] for macro in request.defines}
    includes: list[str] = []
    typedef_words: set[str] = set()
    hoisted_over: frozenset[str] = frozenset()
    banner = _BANNER.match(request.source)
    for number in range(banner[0].count("\n") if banner else 0, min(len(lines), _LINES_SCANNED)):
        line = lines[number]
        if match := _INCLUDE.fullmatch(line):
            name = match[1][1:-1]
            may_reorder = may_reorder and bool(re.match(hints.toolkit_headers or "$", name))
            if typedef_words and not may_reorder:
                break
            includes.append(f"#include {match[1]}\n")
            lines[number] = ""
            types.update(kind for header, kind in hints.declared_types if header == name)
            hoisted_over = frozenset(typedef_words)
        elif may_reorder and (match := _TYPEDEF.fullmatch(line)):
            if not types.issuperset(words := re.findall(r"\w+", match[1])):
                break
            types.add(match[2])
            typedef_words.update(words, [match[2]])
        elif not _BLANK.fullmatch(line):
            break
    kept, deferred = _without_late(request.options, hints.late_macros if may_reorder else ())
    return Split("".join(includes), "\n".join(lines), kept, hoisted_over, deferred)


def _without_late(given: tuple[str, ...], late: tuple[str, ...]) -> tuple[tuple[str, ...], str]:
    """Take out the `-DMACRO=1` of the first macro in `late` that no other option mentions.

    Return the remaining options and that macro, to be defined after the includes, or "" if none.
    """
    for macro in late:
        if [option for option in given if macro in option] == [f"-D{macro}=1"]:
            return tuple(option for option in given if macro not in option), macro
    return given, ""


def group(job: Job, parts: Split) -> str:
    """Return an id that is equal for jobs that can share a PCH, or "" if the job can use none."""
    request, context = job.request, job.context
    flags = [option for option in request.options if not option.startswith(("-D", "-U"))]
    interferes = any("pch" in flag or "pre-include" in flag for flag in flags)
    if not parts.prefix or request.paths or interferes:
        return ""
    inputs = (parts.prefix, parts.options, request.arch, request.emit, request.headers)
    shared = (*inputs, context.search)
    places = (folder_of(context.origin), context.cwd, context.toolkit_prefixes)
    spelled = [folder_of(context.display_name), *map(context.spelled, context.search)]
    return digest_of([("group", json.dumps([shared, places, spelled]))])[:16]


def cost(job: Job) -> Cost:
    source, hints = job.request.source, job.hints
    parts = split(job.request, hints)
    return Cost(
        _LEAST_SECONDS + _parse_seconds(source, hints) + len(source) / _BYTES_PER_SECOND,
        group(job, parts),
        _parse_seconds(parts.prefix, hints),
        bool(hints.family_header) and hints.family_header in parts.prefix,
    )


def _parse_seconds(source: str, hints: Hints) -> float:
    """Estimate the time that it takes to parse a source's headers."""
    slow = "|".join(filter(None, [_SLOW_HEADERS, hints.slow_headers]))
    for names, seconds in ((_SLOWEST_HEADERS, 1.7), (slow, 1.1)):
        if re.search(rf"#\s*include\s*.(?:{names})", source):
            return seconds
    return 0.1
