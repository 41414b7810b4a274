"""Find stored entries, and judge each against the files and folders of its last use.

An entry is stale if its source, a header or the package that requested it has changed, and fresh if
not. Its state is unknown if this machine can't tell, as when it has another compiler.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from kcache import tools
from kcache.admin import queries
from kcache.cache.explain import comparison
from kcache.cache.lookup import Stores
from kcache.inputs import source_versions
from kcache.inputs.sources import resolved
from kcache.model.artifact import Artifact
from kcache.model.client import Registry
from kcache.model.entry import SOURCE, Entry
from kcache.model.frameworks import FRAMEWORKS
from kcache.model.reasons import Change, Reason, State
from kcache.model.request import (
    DEFAULT_CLIENT,
    TRITON,
    Compiler,
    IncludeContext,
    Job,
    content_digest,
)
from kcache.store.index import Filter, Row, context_with_name, equal, matching, named, starting
from kcache.tools.includes.replay import folder_of
from kcache.tools.source_paths import without_line_path
from kcache.util import text
from kcache.util.diffs import unified
from kcache.util.errors import (
    DamagedError,
    KcacheError,
    NoCompilerError,
    UntrustedError,
    UsageError,
)
from kcache.util.logs import Warnings

_MOST_SHOWN = 200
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
    artifact: Artifact | None = None  # in place of `entry`


class Inspector:
    """Finds entries by file, name or key, and judges their freshness without compiling."""

    def __init__(self, stores: Stores, clients: Registry) -> None:
        self._stores = stores
        self._clients = clients
        self._warnings = Warnings()
        self._compiler = cache(partial(_compiler, clients))

    def inspect(self, subject: str, targets: Sequence[str] = ()) -> list[Inspection]:
        """Judge the entries that `subject` names: a source file, a name, a key prefix or a pattern.

        Fresh entries come first. If any entry is for one of `targets`, the others are left out.
        Raise UsageError if `subject` is taken as a key prefix and several keys start with it.
        """
        file = text.absolute(subject, os.getcwd())
        source = None
        with suppress(UsageError):  # not a source file, so perhaps a name or a key
            source = _source_in(file)
        # `builds` are compared with this file, and `others` with their own sources.
        others = self._rows_that_name(file) if source is not None else []
        builds = [row for row in self._rows_of_file(file, source, not others) if row not in others]
        if not builds and not others:
            others = self._rows_that_include(file) if source is not None else []
            others = others or self._rows(named(subject)) or self._rows_of_key(subject.lower())
            if not others and subject and source is None:
                others = self._rows(matching(subject))
        found = self._nearest_builds(builds, file, source)
        found += [self.judge(row, diffs=True) for row in others]
        wanted = resolved(targets)
        found = [i for i in found if i.row.arch in wanted] or found
        return sorted(found, key=lambda inspection: inspection.state is not State.FRESH)

    def _nearest_builds(self, rows: list[Row], file: str, source: str | None) -> list[Inspection]:
        """Judge against `file` those `rows` that were built from `source`, the file's current text.

        If none was, judge the last used one for each target, output kind and set of options.
        """
        digest = source is not None and _digest(source)
        if current := [row for row in rows if row.source == digest]:
            return [self.judge(row, file, diffs=True) for row in current]
        latest: dict[object, Inspection] = {}
        for row in rows:
            inspection = self.judge(row, file, diffs=True)
            latest.setdefault(_variant(inspection), inspection)
        return list(latest.values())

    def _rows_of_file(self, file: str, source: str | None, may_match_by_name: bool) -> list[Row]:
        """Return the rows that have this file's path or its text, `source`, last used first.

        If there are none, `may_match_by_name` allows the kernels that are named after the file,
        except those that include it as a header.
        """
        paths = {file, os.path.normpath(file), os.path.realpath(file)}
        filters = [equal("file", path) for path in paths]
        if source is not None:
            filters.append(equal("source", _digest(source)))
        rows = {(row.store, row.key): row for where in filters for row in self._rows(where)}
        if not rows and source is not None and may_match_by_name:
            # The file may have been moved and edited, or compiled as a string.
            return [row for row in self._rows_named_after(file) if not self._includes(row, file)]
        return sorted(rows.values(), key=lambda row: -row.last_used)

    def _rows_that_include(self, file: str) -> list[Row]:
        """Return the rows of the kernels that are named after the header `file` and include it.

        For `a/x.h`, those are the kernels named `x` that include an `x.h` from any folder.
        """
        return [row for row in self._rows_named_after(file) if self._includes(row, file)]

    def _rows_named_after(self, file: str) -> list[Row]:
        return self._rows(named(os.path.splitext(os.path.basename(file))[0]))

    def _includes(self, row: Row, file: str) -> bool:
        """Return whether the entry read one of the user's headers with this file's base name."""
        with suppress(DamagedError, OSError):
            if entry := self._stores.by_root[row.store].read(row.address):
                names = (os.path.basename(copy.path) for copy in entry.inputs.copies.values())
                return os.path.basename(file) in names
        return False

    def _rows_that_name(self, file: str) -> list[Row]:
        """Return the rows of the source strings whose leading `#line` names this file, and of the
        frameworks' kernels and graphs that it defines.

        A relative path in the `#line` only has to match the end of the file's path.
        """
        real = os.path.realpath(file)

        def names_file(context: IncludeContext) -> bool:
            if context.client in FRAMEWORKS:
                return any(os.path.realpath(each.path) == real for each in context.versions)
            if context.file or not context.line:
                return False
            if context.line.startswith("/"):
                return os.path.realpath(context.line) == real
            return os.path.normpath(file).endswith(f"/{os.path.normpath(context.line)}")

        rows = self._rows(context_with_name(os.path.basename(file)))
        return [row for row in rows if row.context and names_file(row.context)]

    def _rows_of_key(self, prefix: str) -> list[Row]:
        rows = self._rows(starting("key", prefix)) if prefix else []
        if len({row.key for row in rows}) > 1:
            listed = "".join(f"\n  {row.key[:24]}  {row.arch}  {row.name}" for row in rows[:20])
            raise UsageError(f"several keys start with {prefix}; give more of one:{listed}")
        return rows

    def _rows(self, where: Filter) -> list[Row]:
        return list(queries.select(self._stores, where, "used", _MOST_SHOWN))

    def judge(self, row: Row, file: str = "", diffs: bool = False) -> Inspection:
        """Compare an entry with the current source, headers, compiler and package versions.

        `file` is the source to compare with, by default that of the entry's last use. `diffs` adds
        text diffs to the changes. A damaged or missing entry gets the state UNKNOWN.
        """
        try:
            entry = self._stores.read(self._stores.bucket_of(row.store, row.bucket), row.address)
            if entry is None:
                raise DamagedError("its file is gone")
            if isinstance(entry, Artifact):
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

    def _compare(self, row: Row, entry: Entry, context: IncludeContext, diffs: bool) -> Inspection:
        if context.file and not os.access(folder_of(context.file) or "/", os.X_OK):
            note = f"can't see {folder_of(context.file)} from here"
            return Inspection(row, entry, State.UNKNOWN, [], note)
        request, changes = entry.inputs.request, []
        try:
            request = replace(request, source=_source_in(context.file)) if context.file else request
        except UsageError as error:
            if os.path.isfile(context.file) and not os.access(context.file, os.R_OK):
                return Inspection(row, entry, State.UNKNOWN, [], str(error))
            name = comparison.display_path(context.file)
            changes.append(Change(Reason.SOURCE, name, "is gone, or is not text"))
        here, stores = self._compiler(entry.tool, context.library), self._stores
        job = Job(request, context, entry.name, here)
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


def _judge_artifact(row: Row, artifact: Artifact) -> Inspection:
    """Judge an artifact by the files that define it. It may still hit after an edit of those."""
    if changes := list(_edits(row.context or artifact.built.context)):
        return Inspection(row, None, State.STALE, changes, would_hit=True, artifact=artifact)
    note = f"only {artifact.request.client} can tell whether it will ask for this again"
    return Inspection(row, None, State.UNKNOWN, [], note, artifact=artifact)


def _edits(context: IncludeContext) -> Iterator[Change]:
    """Yield a change for each file that has been edited since it defined a kernel or a graph."""
    for then in (version for version in context.versions if version.kind == "file"):
        if (now := source_versions.of_file(then.path)) and now != then:
            yield Change(Reason.SOURCE, comparison.display_path(then.path), "changed")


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
            name = comparison.display_path(path)
            diff = unified(name, source, content) if diffs else ""
            yield Change(Reason.SOURCE, name, "changed", diff)


def only_binary(found: list[Inspection], subject: str) -> bytes:
    """Return the binary for `inspect -o`: of the only fresh entry, or else of the only one at all.

    Raise if that leaves several, or if the entry is damaged or a cached compile error. For an
    artifact, this is its cubin or its only file.
    """
    best = [i for i in found if i.state is State.FRESH] or found
    if len({i.row.key for i in best}) > 1:
        rows = [inspection.row for inspection in best[:20]]
        listed = "".join(f"\n  {r.key[:12]}  {r.arch}  {r.emit}  {r.defines}" for r in rows)
        raise UsageError(f"-o takes one entry, and {subject} has several; give a key:{listed}")
    if artifact := best[0].artifact:
        return artifact.files[max(artifact.files, key=lambda name: name.endswith(".cubin"))]
    if best[0].entry is None:
        raise KcacheError(f"{subject} is {best[0].note}")
    if best[0].entry.failed:
        raise KcacheError(f"the compiler refused {subject}, so there is no binary; see --log")
    return best[0].entry.binary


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


def _source_in(file: str) -> str:
    return without_line_path(text.read(file))[0]


def _digest(source: str) -> str:
    return content_digest(text.encode(source))


def _variant(inspection: Inspection) -> object:
    """Return what tells the builds of one file apart: the target, output kind and options."""
    options = inspection.entry.inputs.request.options if inspection.entry else inspection.row.key
    return inspection.row.arch, inspection.row.emit, options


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
