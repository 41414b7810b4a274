"""Detect the NVRTC entries that releases 0.1.0 and 0.2.0 may have got wrong."""

import os
import re
from typing import NamedTuple

from kcache.model.entry import SOURCE, Entry, Inputs
from kcache.model.request import Job, Request
from kcache.tools.nvrtc import options
from kcache.tools.option_syntax import values_of
from kcache.tools.source_paths import relocated

_QUOTED_INCLUDE = re.compile(r"include\w*+[\s(]*+[^<]")
QUOTED_NAME = re.compile(r'include[\s(]*"([^"\n]+)"')
_MAKES_177_AN_ERROR = re.compile(r"--diag-error=.*\b177\b")
_STATED_VERSION = re.compile(rb"Cuda compilation tools, release [\d.]+, V([\d.]+)")


class _Facts(NamedTuple):
    """What the checks in this module need to know about an entry's includes."""

    is_cleared: bool  # it has the `checked` condition, with which 0.2.0 marked its own
    has_name: bool  # it has a condition on the source's file name
    has_include_next: bool
    has_linked_headers: bool
    own_paths: tuple[str, ...]
    asked_by_source: frozenset[str]  # the spellings that were looked up beside the source
    hides_a_lookup: bool  # a header includes one that was read already, and no lookup says so
    asks_for_a_path: bool  # one of the user's headers has `__FILE__` or its like


def _facts(inputs: Inputs) -> _Facts:
    _, includes, copies = inputs
    own_paths = tuple(copy.path for copy in copies.values())
    beside = [lookup for lookup in includes.lookups if lookup.kind == "beside"]
    named = {name for copy in copies.values() for name in QUOTED_NAME.findall(copy.text)}
    # A name with no folder is safe, since that header is beside its includer.
    unasked = {name for name in named if "/" in name} - {lookup.spelling for lookup in beside}
    return _Facts(
        includes.condition("checked") is not None,
        includes.condition("name") is not None,
        any("include_next" in copy.text for copy in copies.values()),
        any(header.same_file != number for number, header in enumerate(includes.headers)),
        own_paths,
        frozenset(lookup.spelling for lookup in beside if lookup.origin == SOURCE),
        _names_any(unasked, own_paths),
        any("__FILE__" in copy.text or "__BASE_FILE__" in copy.text for copy in copies.values()),
    )


def _names_any(spellings: set[str], paths: tuple[str, ...]) -> bool:
    return any(path.endswith(f"/{spelling}") for spelling in spellings for path in paths)


def _fault_of_0_1_0(
    facts: _Facts, request: Request, binary: bytes, compiler: str, pch: bool
) -> str:
    """Return the feature of this compile that release 0.1.0 may have got wrong, or "".

    `compiler` is the compiler's identity, and `pch` says whether the compile used a PCH.
    """
    in_memory = dict(request.headers)
    stated = _STATED_VERSION.match(binary, max(0, binary.find(b"Cuda compilation tools")))
    if facts.has_include_next:
        return "#include_next"
    named = set(QUOTED_NAME.findall(request.source)) if facts.own_paths else set()
    if facts.hides_a_lookup or _names_any(named - facts.asked_by_source, facts.own_paths):
        return "a header that is included twice"
    if facts.has_linked_headers and pch:
        return "a linked header that was precompiled"
    if in_memory.keys() & values_of(request.options, "--pre-include"):
        return "a pre-included header in memory"
    if any(map(_QUOTED_INCLUDE.search, in_memory.values())):
        return "the includes of a header in memory"
    if stated and not compiler.startswith((f"NVRTC {stated[1].decode()} ", "NVRTC of unknown")):
        return "the compiler's version"
    return ""


_known: dict[str, _Facts] = {}  # by the digest of the includes, so that each is unpacked once


def _facts_of(entry: Entry) -> _Facts:
    if (facts := _known.get(entry.includes_digest)) is None:
        facts = _known[entry.includes_digest] = _facts(entry.inputs)
    return facts


def _shows_a_rewrite(entry: Entry, job: Job, facts: _Facts) -> str:
    """Return what may be wrong in the entry because an old release altered the call, or "".

    Releases 0.1.0 and 0.2.0 made paths absolute, added an include folder, and named the source with
    `#line`.
    """
    built, context = entry.built.context, job.context
    if entry.failed and "open source file" in entry.log and not context.search:
        return "the wording of a missing header"
    if any(_MAKES_177_AN_ERROR.match(option) for option in job.request.options):
        return "" if entry.failed or context.is_renamed else "a warning that is an error"
    if not (facts.own_paths and (context.is_native or context.spelled_from)):
        return ""
    from kcache.tools.binaries import holds_text

    as_called = (relocated(f"{path}(", built, context)[:-1] for path in facts.own_paths)
    respelled = [old for old, new in zip(facts.own_paths, as_called, strict=True) if old != new]
    if facts.asks_for_a_path and (respelled or context.display_name != built.origin):
        return "the path in `__FILE__`"
    code = entry.output("ptx") or entry.binary
    if context.is_native and not job.request.paths and any(holds_text(code, p) for p in respelled):
        return "the path of a header"
    return ""


def fault(entry: Entry, job: Job) -> str:
    """Return why an entry from release 0.1.0 or 0.2.0 may be wrong for this job, or ""."""
    facts, request = _facts_of(entry), job.request
    if rewritten := _shows_a_rewrite(entry, job, facts):
        return rewritten
    if options.is_relocatable(request.options, request.emit) and not facts.has_name:
        from kcache.tools.binaries import holds_source_name

        names = {os.path.basename(context.origin) for context in (entry.built.context, job.context)}
        if len(names) > 1 and holds_source_name(entry.binary, entry.emit):
            return "the file's name in its symbols"
    if facts.is_cleared or entry.built.context.versions:  # release 0.1.0 wrote neither
        return ""
    return _fault_of_0_1_0(facts, request, entry.binary, entry.compiler, entry.built.pch)
