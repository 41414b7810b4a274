"""Turn a program's NVRTC call into a job, and a stored log into the log that NVRTC would give.

The CuPy drop-in and the proxy share this code.
"""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from kcache.model import targets
from kcache.model.client import Profile
from kcache.model.entry import Entry
from kcache.model.request import UNNAMED, IncludeContext, Job
from kcache.tools.base import Call, Parsed
from kcache.tools.nvrtc import options
from kcache.tools.nvrtc.tool import TOOL as NVRTC
from kcache.tools.option_syntax import embeds_paths
from kcache.tools.source_paths import relocated
from kcache.util import caller, text
from kcache.util.errors import Cause, Uncacheable, UsageError

# An invalid option. Given last, it makes NVRTC check the other options and stop without compiling.
STOP = "--kcache-stop"

# The kinds of `Lookup` that search for a relative name.
_BY_A_RELATIVE_NAME = ("beside", "search", "first", "cwd", "next", "restart")
_REMARKS = r"(?:nvrtc: warning: .*\n)*"


class NvrtcCall(NamedTuple):
    """What a program hands to NVRTC."""

    source: str
    name: str
    options: tuple[str, ...]
    emit: str
    name_expressions: Sequence[str]
    headers: Mapping[str, str] = {}


def job(call: NvrtcCall, profile: Profile, name: str, known: IncludeContext) -> Job:
    """Return the call as a job with the display name `name`. Raise UsageError to leave it to NVRTC.

    `known` is as much of the include context as the client knows, with at least the caller's
    working directory.
    """
    if any(each.startswith("\ufeff") for each in (call.source, *call.headers.values())):
        raise Uncacheable(Cause.TEXT, "NVRTC takes no byte-order mark")
    given_name = "" if call.name == UNNAMED else call.name or "default_program"  # NVRTC's default
    if given_name in call.headers:
        raise Uncacheable(Cause.HEADER_NAME, "one of its headers has its own name")
    parsed = options.parse(call.options)
    if embeds_paths(parsed.options):
        known = known._replace(cwd=_logical_cwd(known.cwd))
    arch, context = _target_and_context(parsed, call.emit, known, profile, given_name)
    arguments = (call.source, parsed.options, arch, call.emit, context, call.name_expressions)
    return NVRTC.job(Call(profile.compiler, name, *arguments, call.headers, hints=profile.hints))


def _logical_cwd(cwd: str) -> str:
    """Return the caller's $PWD if that is the same folder as `cwd`, and otherwise `cwd`.

    The two differ when a symlink leads there, and NVRTC's debug information then holds $PWD.
    """
    named = caller.environments()[-1].get("PWD", "")
    with suppress(OSError):
        return named if named.startswith("/") and os.path.samefile(named, cwd) else cwd
    return cwd


@lru_cache(64)  # a program's calls mostly differ only in their source
def _target_and_context(
    parsed: Parsed, emit: str, context: IncludeContext, profile: Profile, given_name: str
) -> tuple[str, IncludeContext]:
    """Return the call's target, and `context` with the -I folders and the source's name added.

    Raise Uncacheable if the target is invalid, or kcache can't serve `emit` with these options.
    """
    try:
        target = targets.combined(parsed.targets) if parsed.targets else targets.DEFAULT
    except UsageError as error:
        raise Uncacheable(Cause.REJECTED_OPTION, str(error)) from None
    if (emit == "ltoir") != (options.LTO in parsed.options):
        raise Uncacheable(Cause.OUTPUT, "with these options NVRTC makes no such output")
    if emit == "ptx" and target.startswith("sm_"):
        raise Uncacheable(Cause.OUTPUT, "NVRTC would also assemble this PTX")
    search = tuple(text.absolute(each, context.cwd) for each in parsed.folders)
    written = list(parsed.folders)
    if given_name and not context.name:
        written.append(given_name)
        context = context._replace(name=text.absolute(given_name, context.cwd))
    if context.is_native:  # recordings and `inspect` identify the source by this name
        context = context._replace(line=given_name)
    context = context._replace(search=search).with_spellings(written, context.cwd)
    if given_name and embeds_paths(parsed.options):  # debug information holds the cwd
        context = context._replace(spelled_from=context.cwd)
    return targets.with_output(target, emit)[0], profile.classify_folders(context)


def check_entry(entry: Entry, job: Job) -> None:
    """Raise Uncacheable if the entry may not be what NVRTC itself would give this caller."""
    if entry.failed and not all(map(options.is_recordable, job.request.options)):
        raise Uncacheable(Cause.REJECTED_OPTION, "an option that kcache does not know may be wrong")
    # NVRTC resolves an include of the source's own name to the source itself. So an entry that was
    # built under another name is suspect if one of its includes matches this caller's name.
    name = job.context.spelled(job.context.origin)
    if not name.startswith("/") and name != entry.built.context.spelled(entry.built.context.origin):
        for kind, _, spelling, _ in entry.inputs.includes.lookups:
            if kind in _BY_A_RELATIVE_NAME and os.path.basename(spelling) == os.path.basename(name):
                problem = f"its include of {spelling} may mean the source itself"
                raise Uncacheable(Cause.SELF_INCLUDE, problem)


def remarks_in(log: str) -> str | None:
    """Return NVRTC's warnings about the options, from the log of a call that ended in `STOP`.

    Return None if NVRTC stopped before `STOP`, which means that it rejected another option.
    """
    *remarks, last = log.splitlines(keepends=True) or [""]
    return "".join(remarks) if STOP in last else None


def log(stored: str, built: IncludeContext, here: IncludeContext, remarks: str) -> str:
    """Return the stored log as this caller would get it, with its paths and option warnings.

    `built` is the include context of the stored compile, and `here` is the caller's. `remarks` are
    NVRTC's warnings on the caller's options, including overridden ones that the stored compile
    never saw.
    """
    if not stored:
        return remarks
    on_canonical_options = re.match(_REMARKS, stored)
    assert on_canonical_options is not None
    later = [x for x in on_canonical_options[0].splitlines(True) if x not in remarks]
    rest = stored[on_canonical_options.end() :]
    return remarks + "".join(later) + relocated(rest, built, here)
