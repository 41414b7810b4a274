"""Judge a stored entry against the files and folders of its last use.

An entry is stale if its source, a header or the package that requested it has changed, and fresh if
not. Its state is unknown if this machine can't tell, as when it has another compiler.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from kcache import tools
from kcache.cache.explain import comparison
from kcache.cache.lookup import Stores
from kcache.inputs import source_versions
from kcache.model.client import Registry
from kcache.model.client_table import FRAMEWORKS
from kcache.model.entry import SOURCE, Entry
from kcache.model.reasons import Change, Reason, State
from kcache.model.request import (
    DEFAULT_CLIENT,
    FOLDER,
    TRITON,
    Compiler,
    IncludeContext,
    Job,
)
from kcache.store.index import Row
from kcache.tools.includes.headers import folder_of
from kcache.util import text
from kcache.util.caller import display_path
from kcache.util.diffs import unified
from kcache.util.errors import (
    DamagedError,
    KcacheError,
    NoCompilerError,
    UntrustedError,
    UsageError,
)
from kcache.util.logs import Warnings

_LINE_NUMBER = re.compile(r"\A#line \d+\n")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include\w*[ \t]*[<"]([^>"\n]+)', re.MULTILINE)


class Inspection(NamedTuple):
    """One entry, and how it compares with today's inputs."""

    row: Row
    entry: Entry | None  # None if the entry is damaged or untrusted
    state: State
    changes: list[Change]
    note: str = ""  # why the state is unknown, or what was not checked
    # Whether the same request is known to still hit. A stale entry can, as after a package upgrade.
    would_hit: bool = False


class Inspector:
    """Judges the freshness of entries without compiling."""

    def __init__(self, stores: Stores, clients: Registry) -> None:
        self._stores = stores
        self._clients = clients
        self._warnings = Warnings()
        self._including: dict[object, bool] = {}
        self._compiler = cache(partial(_compiler, clients))

    def judge(self, row: Row, file: str = "", diffs: bool = False) -> Inspection:
        """Compare an entry with the current source, headers, compiler and package versions.

        `file` is the source to compare with, by default that of the entry's last use. `diffs` adds
        text diffs to the changes. A damaged or missing entry gets the state UNKNOWN.
        """
        try:
            entry = self._stores.read(self._stores.by_root[row.store], row.address)
            if entry is None:
                raise DamagedError("its file is gone")
            if not entry.tool:
                return _judge_artifact(row, entry)
            if entry.tool not in tools.TOOLS:
                note = unknown_tool(entry)
                self._warnings.once(f"can't judge some entries: {note}", "unknown tool")
                return Inspection(row, entry, State.UNKNOWN, [], note)
            context = row.context or entry.built.context
            return self._compare(row, entry, context._replace(file=file or context.file), diffs)
        except UntrustedError as error:
            return Inspection(row, None, State.UNKNOWN, [], f"never used: {error}")
        except (DamagedError, OSError) as error:
            note = f"damaged ({error}); run `kcache verify --repair`"
            return Inspection(row, None, State.UNKNOWN, [], note)

    def includes(self, row: Row, header: str) -> bool:
        """Return whether an entry's includes, as at its last use, lead to the path `header`."""
        with suppress(KcacheError, OSError):
            entry = next(self._stores.by_root[row.store].heads([row.address]), None)
            if entry and entry.tool in tools.TOOLS:
                context = row.context or entry.built.context
                key = (entry.includes_digest, context.origin, context.search, context.cwd)
                if (key, header) not in self._including:
                    self._including[key, header] = self._leads_to(entry, context, header)
                return self._including[key, header]
        return False

    def _leads_to(self, entry: Entry, context: IncludeContext, header: str) -> bool:
        real, (_, includes, copies) = os.path.realpath(header), entry.inputs
        paths = [copy.path for copy in copies.values()]
        asked = (lookup.spelling for lookup in includes.lookups)
        compiler = self._compiler(entry.tool, context.library)
        if (read := tools.named(entry.tool).files_read(entry, context)) is not None:
            paths += (path for path in read if path.endswith(f"/{os.path.basename(header)}"))
        elif os.path.basename(header) in map(os.path.basename, asked):
            replay = self._stores.checker.replay(compiler, context)
            list(replay.mismatches(includes))
            paths += (path for path, file in replay.seen.items() if file)
        return real in map(os.path.realpath, paths)

    def _compare(self, row: Row, entry: Entry, context: IncludeContext, diffs: bool) -> Inspection:
        if context.file and not os.access(folder_of(context.file) or "/", os.X_OK):
            note = f"can't see {folder_of(context.file)} from here"
            return Inspection(row, entry, State.UNKNOWN, [], note)
        request, changes = entry.inputs.request, []
        try:
            if context.file:
                request = replace(request, source=tools.named(entry.tool).source_in(context.file))
        except UsageError as error:
            if os.path.isfile(context.file) and not os.access(context.file, os.R_OK):
                return Inspection(row, entry, State.UNKNOWN, [], str(error))
            name = display_path(context.file)
            changes.append(Change(Reason.SOURCE, name, "is gone, or is not text"))
        here, stores = self._compiler(entry.tool, context.library), self._stores
        job = Job(request, context, entry.name, here, is_host_code=entry.is_host_code)
        if request != entry.inputs.request or not stores.match(entry, job):
            changes += comparison.changes(entry, job, stores.checker, diffs)
        if here.missing:
            can_be_used = bool(self._clients[DEFAULT_CLIENT].version) and not context.is_native
            return _on_trust(row, entry, changes, can_be_used)
        if here.identity != entry.compiler:
            note = f"the compiler here is not {entry.compiler}"
            return Inspection(row, entry, State.UNKNOWN, changes, note)
        header_changed = any(change.kind is Reason.HEADER for change in changes)
        if header_changed and (hidden := _invisible_path(entry, context)):
            return Inspection(row, entry, State.UNKNOWN, [], f"can't see {hidden} from here")
        outdated = list(_outdated(entry, context, diffs))
        state = State.STALE if changes or outdated else State.FRESH
        return Inspection(row, entry, state, [*outdated, *changes], would_hit=not changes)


def _judge_artifact(row: Row, entry: Entry) -> Inspection:
    """Judge an artifact by the files that define it. It may still hit after an edit of those."""
    if changes := list(_edits(row.context or entry.built.context)):
        return Inspection(row, entry, State.STALE, changes, would_hit=True)
    asker = "its library" if row.client == FOLDER else row.client
    note = f"only {asker} can tell whether it will ask for this again"
    return Inspection(row, entry, State.UNKNOWN, [], note)


def _edits(context: IncludeContext) -> Iterator[Change]:
    """Yield a change for each file that has been edited since it defined a kernel or a graph."""
    for then in (version for version in context.versions if version.kind == "file"):
        if (now := source_versions.of_file(then.path)) and now != then:
            yield Change(Reason.SOURCE, display_path(then.path), "changed")


def unknown_tool(entry: Entry) -> str:
    return f"built by {entry.tool}, a tool that this release of kcache does not know"


def compiler_name(entry: Entry) -> str:
    """Return a name for the entry's compiler in a message, such as "NVRTC".

    For an entry that was built through the C library, it is the library's file name instead.
    """
    library = "" if entry.tool == TRITON else entry.built.context.library
    return os.path.basename(library) or entry.compiler.split()[0]


def _compiler(clients: Registry, tool: str, library: str) -> Compiler:
    try:
        return clients.profile(tool, library).compiler
    except NoCompilerError as error:
        return Compiler.absent(tool, str(error))


def _on_trust(row: Row, entry: Entry, changes: list[Change], can_be_used: bool) -> Inspection:
    """Judge an entry whose compiler is not installed: fresh if `can_be_used` and nothing changed.

    `can_be_used` says that a program here could hit it even so, as CuPy can. Otherwise the state is
    unknown, never stale, since this machine may only maintain the store for others.
    """
    note = f"no {compiler_name(entry)} here"
    if changes or not can_be_used:
        return Inspection(row, entry, State.UNKNOWN, changes, note)
    note += ", so it is used on trust: your headers match, and the compiler's are not checked"
    return Inspection(row, entry, State.FRESH, [], note, would_hit=True)


def _outdated(entry: Entry, context: IncludeContext, diffs: bool) -> Iterator[Change]:
    """Yield the changes after which the entry's program may ask for a different source.

    These are a new version of a package that requested it, and for a source string, an edit to that
    text in the file that its leading `#line` names.
    """
    yield from source_versions.upgrades(context.versions)
    if context.client in FRAMEWORKS:
        yield from _edits(context)
        return
    # A hit reads no source file, so the file's version may be known only from the build.
    versions = (*context.versions, *entry.built.context.versions)
    known = [version for version in versions if version.kind == "file"]
    if context.file or not (context.line and known):
        return
    path = context.line if context.line.startswith("/") else known[0].path
    if (now := source_versions.of_file(path)) and now.version != known[0].version:
        source, content = _LINE_NUMBER.sub("", entry.inputs.request.source), text.read(path)
        if source.strip() not in content:  # ignore edits to other parts of the file
            name = display_path(path)
            diff = unified(name, source, content) if diffs else ""
            yield Change(Reason.SOURCE, name, "changed", diff)


def _invisible_path(entry: Entry, context: IncludeContext) -> str:
    """Return a path that this process can't look at to check the entry's headers, or "" if none.

    That is one of the user's headers that exists but is unreadable, or an include folder that is
    missing or inaccessible. A folder that the build searched, other than the toolkit's, counts only
    if the entry has a copy of a header in it. Entries keep no copies of a package's headers.
    """
    paths = [copy.path for copy in entry.inputs.copies.values()]
    for path in paths:
        if os.path.exists(path) and not os.access(path, os.R_OK):
            return path
    for folder in context.search:
        is_own = folder in entry.built.context.own_folders
        was_read = any(path.startswith(folder) for path in paths)
        if (was_read or not is_own) and not os.access(folder, os.X_OK):
            return folder
    return ""


def header_tree(entry: Entry) -> Iterator[tuple[int, str]]:
    """Yield the depth and path of each user header once, below the first file that includes it.

    Depth 0 is for the source's own includes, and for headers included through a macro or an option.
    """
    request, includes, copies = entry.inputs
    left = {number for number in copies if includes.headers[number].digest}

    def below(number: int, source: str, depth: int) -> Iterator[tuple[int, str]]:
        origin = includes.headers[number].same_folder if number != SOURCE else SOURCE
        for spelling in _INCLUDE.findall(source):
            asked = [x for x in includes.lookups if x.spelling == spelling and x.found != number]
            # Prefer a quoted lookup from this file's folder, then any kind but a quoted one.
            asked.sort(key=lambda x: (x.kind != "beside" or x.origin != origin, x.kind == "beside"))
            if asked and asked[0].found in left:
                yield from visit(asked[0].found, depth)

    def visit(number: int, depth: int) -> Iterator[tuple[int, str]]:
        left.discard(number)
        yield depth, copies[number].path
        yield from below(number, copies[number].text, depth + 1)

    yield from below(SOURCE, request.source, 0)
    while left:  # headers that were included through a macro or an option
        yield from visit(min(left), 0)
