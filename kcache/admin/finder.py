"""For `inspect`: find the entries that a file, a name or a key stands for, and judge them."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

from kcache import tools
from kcache.admin import queries
from kcache.admin.inspection import Inspection, Inspector
from kcache.cache.lookup import Stores
from kcache.inputs.sources import resolved
from kcache.model.client import Registry
from kcache.model.client_table import FRAMEWORKS
from kcache.model.reasons import State
from kcache.model.request import DEFAULT_TOOL, IncludeContext, content_digest
from kcache.store.index import (
    Filter,
    Row,
    context_with_name,
    equal,
    matching,
    named,
    starting,
)
from kcache.util import packages, text
from kcache.util.errors import DamagedError, KcacheError, UsageError

_MOST_SHOWN = 200


class Finder:
    """Finds entries in the store and its layers."""

    def __init__(self, stores: Stores, clients: Registry) -> None:
        self._stores = stores
        self._inspector = Inspector(stores, clients)

    def inspect(self, subject: str, targets: Sequence[str] = ()) -> list[Inspection]:
        """Judge the entries that `subject` names: a source file, a name, a key prefix or a pattern.

        Fresh entries come first. If any entry is for one of `targets`, the others are left out.
        Raise UsageError if `subject` is taken as a key prefix and several keys start with it.
        """
        file = text.absolute(subject, os.getcwd())
        source = None
        with suppress(UsageError):  # not a source file, so perhaps a name or a key
            source = tools.named(DEFAULT_TOOL).source_in(file)
        # `builds` are compared with this file, and `others` with their own sources.
        others = self._rows_that_name(file) if source is not None else []
        builds = [row for row in self._rows_of_file(file, source, not others) if row not in others]
        # Only a search of the whole store finds who includes a file, so spare a known source that.
        may_be_included = not (builds or others) or not file.endswith((".cu", ".py"))
        is_path = source is not None or "." in os.path.basename(file)
        including = self._that_include(file) if is_path and may_be_included else []
        if including:  # the others were matched only by their names
            builds = [
                row for row in builds if row.file == file or row.source == _digest(source or "")
            ]
        if not (builds or others or including):
            others = self._rows_that_include(file) if source is not None else []
            others = others or self._rows(named(subject)) or self._rows_of_key(subject.lower())
            if not others and subject and source is None:
                others = self._rows(matching(subject))
        found = self._nearest_builds(builds, file, source) + including
        found += [self._inspector.judge(row, diffs=True) for row in others]
        wanted = resolved(targets)
        found = [i for i in found if i.row.arch in wanted] or found
        return sorted(found, key=lambda inspection: inspection.state is not State.FRESH)

    def in_project(self, root: str, targets: Sequence[str] = ()) -> list[Inspection]:
        """Judge the entries whose last use had a source or an include folder in `root`."""

        real_root = os.path.realpath(root)

        @cache
        def is_inside(path: str) -> bool:
            return Path(os.path.realpath(path)).is_relative_to(real_root)

        def is_in_project(context: IncludeContext) -> bool:
            files = (each.path for each in context.versions if each.kind == "file")
            paths = (context.file, context.line, context.cwd, *context.own_folders, *files)
            inside = (x for x in paths if x.startswith("/") and is_inside(x))
            return not all(map(packages.is_installed, inside))

        rows = queries.rows(self._stores, None, targets, "used")
        return self._current(row for row in rows if row.context and is_in_project(row.context))

    def _that_include(self, file: str) -> list[Inspection]:
        """Judge the entries that read the header `file` at their last use, or would read it now."""
        rows = (x for x in queries.select(self._stores, Filter(), "used", None) if x.rebuildable)
        including = (row for row in rows if self._inspector.includes(row, file))
        return self._current(islice(including, _MOST_SHOWN))

    def _current(self, rows: Iterable[Row]) -> list[Inspection]:
        """Judge rows, which come last used first, and leave out the outdated builds.

        A stale entry is outdated if a build of the same kernel is fresh, or was used later.
        """
        found = [self._inspector.judge(row, diffs=True) for row in rows]
        kernels = {_kernel(each) for each in found if each.state is State.FRESH}
        current = []
        for each in found:
            if each.state is State.FRESH or _kernel(each) not in kernels:
                kernels.add(_kernel(each))
                current.append(each)
        return current

    def _nearest_builds(self, rows: list[Row], file: str, source: str | None) -> list[Inspection]:
        """Judge against `file` those `rows` that were built from `source`, the file's current text.

        If none was, judge the last used one for each target, output kind and set of options.
        """
        digest = source is not None and _digest(source)
        if current := [row for row in rows if row.source == digest]:
            return [self._inspector.judge(row, file, diffs=True) for row in current]
        latest: dict[object, Inspection] = {}
        for row in rows:
            inspection = self._inspector.judge(row, file, diffs=True)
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
        """Return the rows of the kernels that are named after a header that may have been moved.

        For `a/x.h`, those are the kernels named `x` that include an `x.h` from any folder.
        """
        return [row for row in self._rows_named_after(file) if self._includes(row, file)]

    def _rows_named_after(self, file: str) -> list[Row]:
        return self._rows(named(os.path.splitext(os.path.basename(file))[0]))

    def _includes(self, row: Row, file: str) -> bool:
        """Return whether the entry read one of the user's headers with this file's base name."""
        with suppress(DamagedError, OSError):
            for entry in self._stores.by_root[row.store].heads([row.address]):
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
    if not (entry := best[0].entry):
        raise KcacheError(f"{subject} is {best[0].note}")
    if entry.failed:
        raise KcacheError(f"the compiler refused {subject}, so there is no binary; see --log")
    cubins_first = sorted(entry.files, key=lambda name: not name.endswith(".cubin"))
    return entry.binary or entry.files[cubins_first[0]]


def _digest(source: str) -> str:
    return content_digest(text.encode(source))


def _variant(inspection: Inspection) -> object:
    """Return what tells the builds of one file apart: the target, output kind and options."""
    options = (
        inspection.entry.inputs.request.options
        if inspection.entry and inspection.entry.tool
        else inspection.row.key
    )
    return inspection.row.arch, inspection.row.emit, options


def _kernel(inspection: Inspection) -> object:
    """Return what the builds of one kernel have in common, across edits."""
    row = inspection.row
    variant = (row.arch, row.emit, row.defines) if not row.rebuildable else _variant(inspection)
    return row.name, row.file, variant
