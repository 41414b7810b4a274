"""What an NVRTC entry depends on: its lookups, and the conditions on how its call was spelled."""

import os
import re
from collections.abc import Iterator, Mapping

from kcache.model.entry import SOURCE, Copy, Includes, Inputs
from kcache.model.request import IncludeContext, Request
from kcache.tools.binaries import holds_source_name, holds_text
from kcache.tools.includes.conditions import FILE_MACROS, SHOWN, kinds_for_file_macros
from kcache.tools.includes.derivation import LookupRecorder
from kcache.tools.includes.headers import HeaderFile
from kcache.tools.includes.replay import Replay
from kcache.tools.includes.trace import Trace
from kcache.tools.nvrtc import options
from kcache.tools.option_syntax import values_of
from kcache.util import text


def derive(trace: Trace, request: Request) -> tuple[Includes, dict[int, Copy]]:
    """Return the compile's includes, and copies of the user's headers by header number."""
    recorder = LookupRecorder(trace, request, Replay(trace.context, trace.snapshot))
    for spelling in map(text.to_path, values_of(request.options, "--pre-include")):
        recorder.ask("absolute" if spelling.startswith("/") else "first", SOURCE, spelling)
        recorder.explained.add(os.path.join(os.getcwd(), spelling))  # NVRTC tries this path too
    named = recorder.absolute_names()
    named |= trace.absolute - recorder.replay.seen.keys() - set(map(trace.in_cwd, trace.relative))
    for spelling in sorted(trace.searched):
        recorder.ask("search", SOURCE, spelling)
    if request.headers or not all(map(options.is_recordable, request.options)):
        for spelling in sorted(trace.relative):
            recorder.ask("cwd", SOURCE, spelling)
    for path in sorted(named):
        recorder.ask("absolute", SOURCE, path)
    recorder.follow()
    if any(o.startswith("-Xcudafe") and not options.is_recordable(o) for o in request.options):
        recorder.tie_to_context()  # such an option may add folders
    return recorder.finish()


# NVIDIA's and CuPy's own headers use their paths only in the messages of failed assertions.
_OF_A_TOOLKIT = re.compile(r"(cub|thrust|cuda|cupy|crt|nv|cooperative_groups)[/_.]")
# NVRTC gives these warnings only in the file that it was told to compile, and not after a #line.
_NEVER_USED = re.compile(r"(was declared but never referenced|was set but never used)")


def condition_kinds(
    inputs: Inputs, context: IncludeContext, code: bytes, log: str
) -> Iterator[str]:
    """Yield each fact about the call that the result may depend on, such as the source's name.

    Each is a kind of condition in `includes/conditions.py`; an entry hits only for callers that
    meet its conditions. `code` is the PTX, or else the binary. Kinds may repeat.
    """
    request, _, copies = inputs
    texts = [request.source, *request.options, *dict(request.headers).values()]
    texts += (copy.text for copy in copies.values())
    names = [os.path.basename(copy.path) for copy in copies.values() if copy.text]
    folders = ("source name", "own folders") if names else ()
    yield from kinds_for_file_macros(texts, has_headers=bool(names))
    is_relocatable = options.is_relocatable(request.options, request.emit)
    if is_relocatable and holds_source_name(code, request.emit):
        yield "name"
    if context.is_renamed or _NEVER_USED.search(log):
        yield "renamed"
    if "open source file" in log:  # NVRTC words this error differently with no -I folder
        yield "has folders"
    if request.emit == "cubin":
        return  # the rest is for programs that call NVRTC, which never ask for a cubin alone
    is_opaque = request.emit == "ltoir" or bool(request.paths)
    if is_opaque or holds_text(code, context.file_macro):
        yield "called" if context.is_native else f"{SHOWN}called"
    if request.paths:
        yield from (f"{SHOWN}source name", f"{SHOWN}working directory")
    if holds_source_name(code, request.emit):
        yield f"{SHOWN}name"
    if is_opaque or any(name in log or holds_text(code, name) for name in names):
        yield from (SHOWN + kind for kind in folders)


def condition_kinds_for_packages(
    headers: Mapping[str, HeaderFile], request: Request, code: bytes
) -> Iterator[str]:
    """Like `condition_kinds`, for paths that installed packages' headers may put in the result.

    `headers` are those that the compile read, by their path within their include folder.
    """
    for name, file in headers.items():
        if _OF_A_TOOLKIT.match(name):
            continue
        if re.search(FILE_MACROS, text.decode(file.raw)):
            yield from ("called", "source name", "package folders")
            continue
        may_show = b"assert" in file.raw and request.emit != "cubin"
        if may_show and (request.emit == "ltoir" or holds_text(code, name)):
            yield f"{SHOWN}package folders"


def includes_itself(inputs: Inputs, context: IncludeContext) -> bool:
    """Return whether the source may include itself, which NVRTC does from memory with no trace.

    That is assumed if its name is relative, and appears as an include name in the source, the
    options or the user's headers, on disk or in memory.
    """
    request, _, copies = inputs
    quoted = re.compile(rf'[<"/]{re.escape(os.path.basename(context.origin))}[>"]')
    texts = [request.source, *request.options, *dict(request.headers).values()]
    texts += (copy.text for copy in copies.values())
    return not context.display_name.startswith("/") and any(map(quoted.search, texts))
