"""Turn CuPy's calls to NVRTC, nvcc and the linker into jobs."""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from kcache import tools
from kcache.clients import nvrtc_calls
from kcache.clients.cupy import installation
from kcache.clients.nvrtc_calls import NvrtcCall
from kcache.model import targets
from kcache.model.client import Profile
from kcache.model.request import NO_FOLDER, UNNAMED, IncludeContext, Job, Part
from kcache.tools.base import Call
from kcache.util import text
from kcache.util.errors import Cause, Uncacheable
from kcache.util.logs import log


class NvccCall(NamedTuple):
    """The arguments of one of CuPy's nvcc compiles."""

    source: str
    options: tuple[str, ...]
    capability: str  # such as 90
    emit: str
    is_separate: bool


class CupyResult(NamedTuple):
    """A compile's output as CuPy expects it, and the job that it answers."""

    binary: bytes
    lowered_names: Mapping[str, str]
    log: str
    job: Job


class NotStored(Exception):
    """A lookup-only attempt to make a CuPy module found nothing cached.

    `make_module` in patches.py catches this and makes its next attempt, so no program sees it.
    """


def nvrtc_job(call: NvrtcCall, profile: Profile, name: str) -> Job:
    """Return CuPy's NVRTC call as a job. Raise UsageError to leave the call to NVRTC."""
    try:
        context = IncludeContext(cwd=os.getcwd())
    except OSError:
        context = IncludeContext(cwd=NO_FOLDER)
    if call.name == UNNAMED:
        context = context._replace(line=_saved_source(call.source))
    elif _is_alone_in_a_temporary_folder(call.name):
        context = context._replace(name=f"{NO_FOLDER}/{os.path.basename(call.name)}")
    return nvrtc_calls.job(call, profile, name, context)


def nvcc_job(call: NvccCall, profile: Profile, name: str) -> Job:
    """Return CuPy's nvcc call as a job. Raise UsageError to leave the call to nvcc."""
    from kcache.tools.nvcc.options import SEPARATE

    nvcc = tools.named(profile.compiler.tool)
    given, folders, other_targets = nvcc.parse(call.options)
    if other_targets or call.is_separate != (SEPARATE in given) or call.emit == "ltoir":
        raise Uncacheable(Cause.OUTPUT, "its options ask for another output than CuPy does")
    # CuPy runs nvcc in a new, empty folder, where a relative path leads nowhere unless it goes up.
    if any(".." in folder for folder in folders if not folder.startswith("/")):
        raise Uncacheable(Cause.OPTION, "a relative -I folder starts in CuPy's temporary folder")
    search = tuple(text.absolute(folder, "/") for folder in folders if folder.startswith("/"))
    context = profile.classify_folders(
        IncludeContext(search=search, line=_saved_source(call.source))
    )
    arch, emit = targets.with_output(targets.combined([f"sm_{call.capability}"]), call.emit)
    compiler, hints = profile.compiler, profile.hints
    return nvcc.job(Call(compiler, name, call.source, given, arch, emit, context, hints=hints))


def link_job(compiled: CupyResult, source: str, profile: Profile) -> Job:
    """Return the job that links `compiled` with the device runtime.

    `source` is the text that lists the link's inputs, and `profile` is the linker's.
    """
    job, context = compiled.job, profile.with_default_folders(IncludeContext(), is_a_file=False)
    call = Call(profile.compiler, job.name, source, (), job.request.arch, "cubin", context)
    made = tools.named(profile.compiler.tool).job(call._replace(binaries={"0": compiled.binary}))
    return made._replace(parts=(Part("0", job),))


def _is_alone_in_a_temporary_folder(path: str) -> bool:
    """Return whether the path looks like the temporary file in which CuPy puts a named source."""
    import tempfile

    folder, file = os.path.split(path)
    if os.path.dirname(folder) != tempfile.gettempdir() or os.path.basename(folder)[:3] != "tmp":
        return False
    with suppress(OSError):
        return set(os.listdir(folder)) <= {file}
    return True


def _saved_source(source: str) -> str:
    """Save the source for profilers if CUPY_CACHE_SAVE_CUDA_SOURCE is on, and return its path.

    Return "" if that is off, or if `#line` can't hold the path. A failed write is only a warning.
    """
    if os.environ.get("CUPY_CACHE_SAVE_CUDA_SOURCE", "") in ("", "0"):
        return ""
    from kcache.util import filesystem

    folder = installation.cache_folder()
    content = text.checked(source, "the source")
    name = hashlib.sha1(content, usedforsecurity=False).hexdigest()
    path = f"{folder}/{name}.cubin.cu"  # named as CuPy names its own
    try:
        if not os.path.exists(path):
            os.makedirs(folder, exist_ok=True)
            with filesystem.replacing(path) as file:
                file.write(content)
    except OSError as error:
        log.warning("can't save %s: %s", path, error.strerror)
    return "" if re.search(r'["\\\n]', path) else path  # characters that #line can't hold
