"""Say which entries of releases 0.1.0 to 0.3.0 may be wrong, so that only those miss.

Release 0.3.0 took each framework's key as complete, stored what it found in their folders, and did
not look for a program's data. nvrtc.py has the faults of the releases before it.
"""

import math
import os
import re

from kcache.model.entry import SOURCE, Entry
from kcache.model.reasons import Miss, Reason
from kcache.model.request import TRITON, Job
from kcache.store.old_formats.entries import OldArtifact, OldEntry
from kcache.tools import clock
from kcache.tools.includes.headers import Freshness

MISS = Miss(
    Reason.COMPILER,
    "an earlier kcache stored it, and it can't be shown to be right; record the program again",
    cause="an earlier kcache",
)

# In a graph's code: attention, a write to an input, or an operator that is not PyTorch's.
_BEYOND_THE_KEY = (
    r"(_attention\w*|aten\.copy_)[.(]|torch\.ops\.(?!aten\.|prims?\.|inductor|higher_order\.|_)"
)
# In a serialized HLO module: the opcode of a constant, then its shape's type and any dimensions.
_HLO_CONSTANT = rb"(?s)\x12\x08constant\x1a.\x10.(?:\x1a([\x01-\x40])(.{1,64}))?"
_HLO_PARAMETER = b"\x12\x09parameter"
_MOST_OWN_ELEMENTS = 7


def fault(entry: Entry, job: Job) -> str:
    """Return what an earlier release may have got wrong in the entry for this job, or ""."""
    if isinstance(entry, OldEntry) and _lacks_a_lookup(entry):
        return "a header that was sought twice"
    if isinstance(entry, OldEntry) and entry.is_before_0_3_0 and entry.tool == "nvrtc":
        from kcache.store.old_formats import nvrtc

        return nvrtc.fault(entry, job)
    if isinstance(entry, OldEntry) and entry.is_before_0_3_0 and entry.tool == "nvcc":
        return "a relative folder in a variable" if _misses_a_folder(entry, job) else ""
    return "its key" if is_never_served(entry) else ""


def _lacks_a_lookup(entry: Entry) -> bool:
    """Return whether a search for DIR/NAME may have hidden that "NAME" was sought beside a file."""
    from kcache.store.old_formats.nvrtc import QUOTED_NAME

    request, includes, copies = entry.inputs
    searched = {x.spelling for x in includes.lookups if x.kind == "search"}
    beside = {(x.origin, x.spelling) for x in includes.lookups if x.kind == "beside"}
    texts = [(includes.headers[number].same_folder, x.text) for number, x in copies.items()]
    return any(
        name in searched and any(other.endswith(f"/{name}") for other in searched)
        for origin, text in [(SOURCE, request.source), *texts]
        for name in QUOTED_NAME.findall(text)
        if (origin, name) not in beside
    )


def _misses_a_folder(entry: Entry, job: Job) -> bool:
    """Return whether a header is in a relative folder of CPATH or its like, which 0.2.0 skipped."""
    from kcache.tools.nvcc import variables

    if not job.context.cwd or job.compiler.missing:
        return False
    folders = variables.relative_paths(job.compiler.path)
    searched = [x.spelling for x in entry.inputs.includes.lookups if x.kind == "search"]
    paths = (os.path.join(job.context.cwd, each, name) for each in folders for name in searched)
    return any(map(os.path.isfile, paths))


def is_never_served(entry: Entry) -> bool:
    """Return whether this is a framework's entry that may be wrong for any program."""
    if not isinstance(entry, OldArtifact):
        return False
    code = entry.details.get("source", "") if entry.emit in ("graph", "autograd") else ""
    is_tuning = (entry.built.context.client, entry.emit) == (TRITON, "tuning")  # by any `do_bench`
    # What came from a folder may be damaged, and has no compile time. Nor has any autograd graph,
    # but that holds no kernel.
    is_from_a_folder = not entry.built.seconds and entry.emit != "autograd"
    return is_tuning or is_from_a_folder or bool(re.search(_BEYOND_THE_KEY, code))


def clock_macros(entry: Entry, job: Job, freshness: Freshness) -> tuple[str, ...]:
    """Return which of `__DATE__` and `__TIME__` an entry uses, given its fresh headers."""
    toolkit = tuple(f"{folder}/" for folder in job.context.toolkit)  # which name neither
    headers = (x.raw for path, x in freshness.files.items() if not path.startswith(toolkit))
    return clock.macros_of(entry.inputs.request, headers)


def as_compiled(entry: Entry, job: Job) -> Job:
    """Return the job that repeats an entry's compile.

    Releases up to 0.2.0 gave NVRTC the source's absolute path, and named the source with `#line`.
    """
    if not (isinstance(entry, OldEntry) and entry.is_before_0_3_0 and entry.tool == "nvrtc"):
        return job
    path, name = job.context.origin, job.context.file_macro
    return job._replace(context=job.context._replace(line=name, spellings=((path, path),)))


def accepts_link_input(entry: Entry) -> bool:
    """Return whether this is 0.2.0's note that nvJitLink takes an input, whatever came before."""
    return isinstance(entry, OldEntry) and entry.is_before_0_3_0 and not entry.failed


def may_have_data(entry: Entry) -> bool:
    """Return False if the entry's bytes show that it holds none of a program's arrays."""
    if not (isinstance(entry, OldArtifact) and entry.is_host_code):
        return False
    content = b"".join(entry.files.values())
    if entry.emit != "executable":
        return b"_load_from_bytes" in content  # a pickled tensor
    constants = re.findall(_HLO_CONSTANT, content)
    # A dimension of 128 or more takes several bytes, which only makes the product larger.
    sizes = [math.prod(start[: size[0]]) for size, start in constants if size]
    is_readable = _HLO_PARAMETER in content or constants
    return not is_readable or max(sizes, default=0) > _MOST_OWN_ELEMENTS
