"""A call that CuPy makes to a compiler as a job, and the job's log as that caller would get it."""

import hashlib
import logging
import os
import re
from contextlib import suppress
from functools import lru_cache

from kcache.clients.cupy import installation
from kcache.clients.cupy.patches import Compiled, NvccCall, NvrtcCall
from kcache.model import targets
from kcache.model.client import Profile
from kcache.model.request import NO_FOLDER, UNNAMED, Job, Part, Site
from kcache.support import text
from kcache.support.errors import UsageError
from kcache.tools import tool
from kcache.tools.log import relocated
from kcache.tools.nvrtc import options
from kcache.tools.nvrtc.tool import TOOL as NVRTC
from kcache.tools.tool import Call, Parsed

_REMARKS = re.compile(r"(?:nvrtc: warning: .*\n)*")


def job(call: NvrtcCall, profile: Profile, name: str) -> tuple[Job, Site]:
    """The job, and its site as the caller wrote it. Raises UsageError to leave it to NVRTC."""
    if call.source.startswith("\ufeff"):
        raise UsageError("NVRTC takes no byte-order mark")
    try:
        cwd = os.getcwd()
    except OSError:
        cwd = NO_FOLDER
    parsed = options.parse(call.options)
    arch, site = _target_and_site(parsed, call.emit, cwd, profile)
    given_name = "" if call.name == UNNAMED else call.name or "default_program"  # as NVRTC has it
    if given_name:
        site = site._replace(name=_located(given_name, cwd))
    elif saved := _saved_source(call.source):
        site = site._replace(line=saved)
    arguments = (call.source, parsed.options, arch, call.emit, site, call.name_expressions)
    made = NVRTC.job(Call(profile.compiler, name, *arguments, hints=profile.hints))
    return made, Site(given_name, parsed.folders, line=made.site.line)


def nvcc_job(call: NvccCall, profile: Profile, name: str) -> Job:
    """Raises UsageError to leave it to nvcc."""
    from kcache.tools.nvcc.options import SEPARATE

    nvcc = tool.named(profile.compiler.tool)
    given, folders, other_targets = nvcc.parse(call.options)
    if other_targets or call.is_separate != (SEPARATE in given) or call.emit == "ltoir":
        raise UsageError("its options ask for another output than CuPy does")
    # CuPy runs nvcc in a new, empty folder, where a relative path leads nowhere unless it goes up.
    if any(".." in folder for folder in folders if not folder.startswith("/")):
        raise UsageError("a relative -I folder starts in CuPy's temporary folder")
    site = Site(search=tuple(text.absolute(f, "/") for f in folders if f.startswith("/")))
    site = profile.marked(site._replace(line=_saved_source(call.source)))
    arch, emit = targets.with_output(targets.combined([f"sm_{call.capability}"]), call.emit)
    return nvcc.job(
        Call(profile.compiler, name, call.source, given, arch, emit, site, hints=profile.hints)
    )


def link_job(compiled: Compiled, source: str, profile: Profile) -> Job:
    job, site = compiled.job, profile.with_default_folders(Site(), is_a_file=False)
    call = Call(profile.compiler, job.name, source, (), job.request.arch, "cubin", site)
    made = tool.named(profile.compiler.tool).job(call._replace(binaries={"0": compiled.binary}))
    return made._replace(parts=(Part("0", job),))


@lru_cache(64)  # a program's kernels mostly have the same options
def _target_and_site(parsed: Parsed, emit: str, cwd: str, profile: Profile) -> tuple[str, Site]:
    target = targets.combined(parsed.targets)
    if (emit == "ltoir") != (options.LTO in parsed.options):
        raise UsageError("with these options NVRTC makes no such output")
    if emit == "ptx" and target.startswith("sm_"):
        raise UsageError("NVRTC would also assemble this PTX")
    site = Site(search=tuple(text.absolute(folder, cwd) for folder in parsed.folders), cwd=cwd)
    return targets.with_output(target, emit)[0], profile.marked(site)


def log(stored: str, built: Site, here: Site, as_written: Site, remarks: str) -> str:
    """`remarks` are NVRTC's on the options as the caller gave them, overridden ones and all."""
    if not stored:
        return remarks
    on_canonical_options = _REMARKS.match(stored)
    assert on_canonical_options is not None
    later = [x for x in on_canonical_options[0].splitlines(True) if x not in remarks]
    rest = stored[on_canonical_options.end() :]
    return remarks + "".join(later) + relocated(relocated(rest, built, here), here, as_written)


def _located(name: str, cwd: str) -> str:
    """A program's name as a site has it. CuPy's temporary folders hold no headers."""
    import tempfile

    folder, file = os.path.split(path := text.absolute(name, cwd))
    if name.startswith("/") and folder.startswith(f"{tempfile.gettempdir()}/tmp"):
        neighbours: list[str] = []
        with suppress(OSError):
            neighbours = os.listdir(folder)
        if set(neighbours) <= {file} and os.path.dirname(folder) == tempfile.gettempdir():
            return f"{NO_FOLDER}/{file}"
    return path


def _saved_source(source: str) -> str:
    """Where the source now is, if CuPy was asked to keep it for profilers."""
    if os.environ.get("CUPY_CACHE_SAVE_CUDA_SOURCE", "") in ("", "0"):
        return ""
    from kcache.support import atomic

    folder = installation.cache_folder()
    content = text.checked(source, "the source")
    name = hashlib.sha1(content, usedforsecurity=False).hexdigest()
    path = f"{folder}/{name}.cubin.cu"  # named as CuPy names its own
    try:
        if not os.path.exists(path):
            os.makedirs(folder, exist_ok=True)
            with atomic.replacing(path) as file:
                file.write(content)
    except OSError as error:
        logging.getLogger("kcache").warning("can't save %s: %s", path, error.strerror)
    return "" if re.search(r'["\\\n]', path) else path  # a #line can't hold these
