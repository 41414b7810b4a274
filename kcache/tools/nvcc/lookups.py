"""Derive the lookups of one nvcc compile from what its tracer saw."""

import os
import re
from collections.abc import Iterator, Sequence

from kcache.model.entry import ABSENT, SOURCE, Copy, Header, Includes, Lookup
from kcache.model.request import Request
from kcache.tools.includes.derivation import LookupRecorder
from kcache.tools.includes.headers import Read, folder_of
from kcache.tools.nvcc.replay import GccReplay, portable
from kcache.tools.nvcc.tracer import GccTracer
from kcache.tools.option_syntax import values_of
from kcache.util import text

_ALWAYS_PRE_INCLUDED = "cuda_runtime.h"


def derive(
    tracer: GccTracer, request: Request, root: str, system_folders: Sequence[str], read: Read
) -> tuple[Includes, dict[int, Copy]]:
    """Return the compile's includes, and copies of the user's headers by header number.

    `root` is CUDA's installation folder. `system_folders` are those that nvcc and gcc search by
    default, and `read` reads the headers in them.
    """
    trace, context = tracer.trace, tracer.trace.context
    trace.direct.update(_probes_beside(tracer))
    replay = GccReplay(context, trace.snapshot, read, root)
    named_by_the_user = replay.leave_out(system_folders)
    recorder = LookupRecorder(trace, request, replay)
    for spelling in [_ALWAYS_PRE_INCLUDED, *values_of(request.options, "--pre-include")]:
        recorder.ask("absolute" if spelling[0] == "/" else "first", SOURCE, text.to_path(spelling))
    for spelling in sorted(trace.searched):
        recorder.ask("search", SOURCE, spelling)
    for spelling in sorted(tracer.relative):  # a variable has named a relative folder
        recorder.ask("cwd", SOURCE, spelling)
    # CPATH and -isystem name folders outside the include context, so record what was probed there
    # by absolute path.
    context_folders = (folder_of(context.origin), context.cwd, *context.search)
    roots = tuple(f"{folder}/" for folder in context_folders if folder)
    elsewhere = {path for path in trace.probed if not path.startswith(roots)}
    for path in sorted(recorder.absolute_names() | elsewhere):
        recorder.ask("absolute", SOURCE, path)
    recorder.follow()
    # A macro may have spelled an absolute path, and the trace can't tell that from a relative one.
    tops = b"|".join({re.escape(os.fsencode(root.split("/")[1])) for root in roots})
    absolute_path = rb"(?<![\w./])/(%s)\b" % tops
    if named_by_the_user or (recorder.has_computed_include and recorder.mentions(absolute_path)):
        recorder.tie_to_context()
    includes, copies = recorder.finish()
    headers, lookups = [*includes.headers], [*includes.lookups]
    # Also record the user's spellings of system folders, for a machine that has no nvcc and so
    # can't expand $CUDA.
    folders = [*(portable(each, root) for each in system_folders), *named_by_the_user]
    lookups += (Lookup("system folder", SOURCE, each, ABSENT) for each in folders)
    for path in tracer.system:
        file, spelling = read(path), portable(path, root)
        lookups.append(Lookup("system", SOURCE, spelling, len(headers) if file else ABSENT))
        if file:
            headers.append(Header(spelling, file.digest, False, len(headers), len(headers)))
    return Includes(tuple(headers), tuple(lookups)), copies


def _probes_beside(tracer: GccTracer) -> Iterator[tuple[str, str]]:
    """Yield an (includer, path) pair for each probe that a quoted include may have made.

    gcc's trace does not say which file asked. So one file stands in for all those read from its
    folder, and is paired with each path below that folder that could be such a probe.
    """
    trace = tracer.trace
    askers = {folder_of(path): path for path in (*sorted(trace.read), trace.context.origin)}
    for folder, asker in askers.items():
        # A quoted include that is not beside its includer goes on to the search path.
        for path in (f"{folder}/{spelling}" for spelling in trace.searched):
            if trace.files.get(path, True) is None:
                yield asker, path
        yield from ((asker, path) for path in tracer.unsearched if path.startswith(f"{folder}/"))
