"""The lookups of one compile by NVRTC, from its trace."""

import os

from kcache.model.entry import SOURCE, Copy, Includes
from kcache.model.request import Request
from kcache.tools.includes.derivation import Record
from kcache.tools.includes.replay import Replay
from kcache.tools.includes.trace import Trace
from kcache.tools.nvrtc import options
from kcache.util import text


def derive(trace: Trace, request: Request) -> tuple[Includes, dict[int, Copy]]:
    """The includes of a compile, and copies of the user's headers among them."""
    record = Record(trace, request, Replay(trace.site, trace.snapshot))
    for spelling in map(text.to_path, options.values(request.options, "--pre-include")):
        record.ask("absolute" if spelling.startswith("/") else "first", SOURCE, spelling)
        record.explained.add(os.path.join(os.getcwd(), spelling))  # NVRTC tries this path too
    named = record.absolute_names()
    named |= trace.absolute - record.replay.seen.keys() - set(map(trace.in_cwd, trace.relative))
    for spelling in sorted(trace.searched):
        record.ask("search", SOURCE, spelling)
    if request.headers or not all(map(options.is_recordable, request.options)):
        for spelling in sorted(trace.relative):
            record.ask("cwd", SOURCE, spelling)
    for path in sorted(named):
        record.ask("absolute", SOURCE, path)
    record.follow()
    if any(o.startswith("-Xcudafe") and not options.is_recordable(o) for o in request.options):
        record.tie_to_site()  # such an option may add folders
    return record.finish()
