"""Which part of a source can be precompiled, and which jobs can share it."""

import json
import re
from typing import NamedTuple

from kcache import options
from kcache.compiler.includes import folder_of
from kcache.request import Job, digest_of

_INCLUDE = re.compile(r'\s*#\s*include\s*(<[^>]+>|"[^"]+")\s*(?://[^\\]*)?')
_BLANK = re.compile(r"\s*(?://[^\\]*)?")
_PLAIN_TYPEDEF = re.compile(r"\s*typedef [\w :<>,]+;\s*")
_LINES_SCANNED = 200


class Split(NamedTuple):
    """A source as its leading includes and the rest, in which every line keeps its number."""

    prefix: str
    rest: str
    hoisted_over: frozenset[str]  # the words of any typedefs that an include was moved above


def split(source: str) -> Split:
    lines = source.split("\n", _LINES_SCANNED)
    includes: list[str] = []
    typedef_words: set[str] = set()
    hoisted_over: frozenset[str] = frozenset()
    for number, line in enumerate(lines[:_LINES_SCANNED]):
        if match := _INCLUDE.fullmatch(line):
            includes.append(f"#include {match[1]}\n")
            lines[number] = ""
            hoisted_over = frozenset(typedef_words)
        elif _PLAIN_TYPEDEF.fullmatch(line):  # as CuPy puts before a kernel's preamble
            typedef_words.update(re.findall(r"\w+", line))
        elif not _BLANK.fullmatch(line):
            break
    return Split("".join(includes), "\n".join(lines), hoisted_over)


def group(job: Job) -> str:
    """Equal for jobs that can use one precompiled header; empty if the job can use none."""
    request, site = job.request, job.site
    prefix = split(request.source).prefix
    if not prefix or request.paths or options.values(request.options, "--pre-include"):
        return ""
    shared = (prefix, request.options, request.arch, request.emit, request.headers, site.search)
    return digest_of([("group", json.dumps([shared, folder_of(site.file)]))])[:16]


def estimated_seconds(job: Job) -> float:
    """A guess that is good enough to start the long compiles first."""
    source = job.request.source
    heavy = re.search(
        r"#\s*include\s*.(cub|thrust|cuda/std|cooperative_groups|cupy/float16)", source
    )
    return 0.1 + (2 if heavy else 0) + 0.03 * source.count("#include") + len(source) / 50_000
