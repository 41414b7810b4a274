"""A program's own call to NVRTC as a job, and the job's log as that caller would get it."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from kcache.model import targets
from kcache.model.client import Profile
from kcache.model.entry import Entry
from kcache.model.request import UNNAMED, Job, Site
from kcache.support import text
from kcache.support.errors import UsageError
from kcache.tools.line_paths import can_be_renamed
from kcache.tools.log import relocated
from kcache.tools.nvrtc import options
from kcache.tools.nvrtc.tool import TOOL as NVRTC
from kcache.tools.tool import Call, Parsed

STOP = "--kcache-stop"  # after other options, it stops NVRTC before it compiles anything

_BY_A_RELATIVE_NAME = ("beside", "search", "first", "cwd", "next", "restart")
_REMARKS = re.compile(r"(?:nvrtc: warning: .*\n)*")


class NvrtcCall(NamedTuple):
    """What a program hands to NVRTC."""

    source: str
    name: str
    options: tuple[str, ...]
    emit: str
    name_expressions: Sequence[str]
    headers: Mapping[str, str] = {}


def job(call: NvrtcCall, profile: Profile, name: str, known: Site) -> tuple[Job, Site]:
    """The job, and its site as the caller wrote it. Raises UsageError to leave it to NVRTC.

    `known` has the caller's working directory, and whatever else its client knows of the site.
    """
    if any(each.startswith("\ufeff") for each in (call.source, *call.headers.values())):
        raise UsageError("NVRTC takes no byte-order mark")
    parsed = options.parse(call.options)
    arch, site = _target_and_site(parsed, call.emit, known, profile)
    given_name = "" if call.name == UNNAMED else call.name or "default_program"  # as NVRTC has it
    if re.search("[\ud800-\udfff]", given_name):
        raise UsageError("its name is not UTF-8, so no #line can give it")
    if given_name in call.headers:
        raise UsageError("one of its headers has its own name")
    if given_name and not site.name:
        site = site._replace(name=text.absolute(given_name, site.cwd))
    if site.client and can_be_renamed(call.source, given_name):
        site = site._replace(line=given_name)  # so that `__FILE__` is spelled as it was given
    arguments = (call.source, parsed.options, arch, call.emit, site, call.name_expressions)
    made = NVRTC.job(Call(profile.compiler, name, *arguments, call.headers, hints=profile.hints))
    return made, Site(given_name, parsed.folders, line=made.site.line)


@lru_cache(64)  # a program's kernels mostly have the same options
def _target_and_site(parsed: Parsed, emit: str, site: Site, profile: Profile) -> tuple[str, Site]:
    target = targets.combined(parsed.targets) if parsed.targets else targets.DEFAULT
    if (emit == "ltoir") != (options.LTO in parsed.options):
        raise UsageError("with these options NVRTC makes no such output")
    if emit == "ptx" and target.startswith("sm_"):
        raise UsageError("NVRTC would also assemble this PTX")
    site = site._replace(search=tuple(text.absolute(each, site.cwd) for each in parsed.folders))
    return targets.with_output(target, emit)[0], profile.marked(site)


def check_self_include(entry: Entry, given_name: str) -> None:
    """NVRTC finds a source under its own name, but a worker knows it by an absolute one."""
    if given_name[:1] not in ("", "/"):
        file_name = os.path.basename(given_name)
        for kind, _, spelling, _ in entry.inputs.includes.lookups:
            if kind in _BY_A_RELATIVE_NAME and os.path.basename(spelling) == file_name:
                raise UsageError(f"its include of {spelling} may mean the source itself")


def remarks_in(log: str) -> str | None:
    """What NVRTC said of the options before `STOP`. None if it refused one of them."""
    *remarks, last = log.splitlines(keepends=True) or [""]
    return "".join(remarks) if STOP in last else None


def log(stored: str, built: Site, here: Site, as_written: Site, remarks: str) -> str:
    """`remarks` are NVRTC's on the options as the caller gave them, overridden ones and all."""
    if not stored:
        return remarks
    on_canonical_options = _REMARKS.match(stored)
    assert on_canonical_options is not None
    later = [x for x in on_canonical_options[0].splitlines(True) if x not in remarks]
    rest = stored[on_canonical_options.end() :]
    return remarks + "".join(later) + relocated(relocated(rest, built, here), here, as_written)
