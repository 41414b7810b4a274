"""List the ways in which an entry's inputs differ from a job's."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from kcache import tools
from kcache.cache.lookup import clock_macros, old_fault
from kcache.model.entry import Entry
from kcache.model.reasons import Change, Reason
from kcache.model.request import Compiler, Job, Request, short_name
from kcache.tools import clock
from kcache.tools.includes.checker import Checker
from kcache.tools.includes.replay import Difference, Mismatch, Replay
from kcache.util import text
from kcache.util.caller import display_path
from kcache.util.diffs import unified
from kcache.util.errors import UsageError

MOST_TRACED_CHANGES = 20  # an upgraded package changes thousands of headers


def summary(found: list[Change]) -> str:
    more = f"; and {len(found) - 3} more" if len(found) > 3 else ""
    return "; ".join(map(str, found[:3])) + more if found else Reason.NEW.value


def changes(entry: Entry, job: Job, checker: Checker, diffs: bool = False) -> list[Change]:
    """List how the job's request, compiler and headers differ from the entry's.

    If nothing differs, return [], or one change if the entry has an `old_fault`. Options and
    include lookups are not compared across tools. With `diffs`, a changed source or header comes
    with a unified diff, if the old text was kept.
    """
    found = list(request_changes(entry.inputs.request, job, diffs))
    if not job.compiler.matches(entry.tool, entry.compiler):
        found.append(compiler_change(entry.compiler, job.compiler))
    if entry.tool != job.compiler.tool:  # options and lookups can't be compared across tools
        return [change for change in found if change.kind is not Reason.OPTION]
    if (traced := tools.of(job).changed_inputs(entry, job, diffs)) is not None:
        named = {change[:2] for change in found}
        return found + [x for x in islice(traced, MOST_TRACED_CHANGES) if x[:2] not in named]
    includes, replay = entry.inputs.includes, checker.replay(job.compiler, job.context)
    mismatches = () if (freshness := checker.check(entry, job)) else replay.mismatches(includes)
    headers: dict[str, Change] = {}
    for mismatch in mismatches:
        change = _header_change(entry, mismatch, replay, diffs)
        headers.setdefault(change.input, change)
    found += headers.values()
    macros = clock_macros(entry, job, freshness) if freshness else ()
    if not (found or clock.holds(macros, entry.clock, job)):
        then = f"was {clock.shown(macros, entry.clock)}; {clock.VARIABLE} fixes it"
        return [Change(Reason.SOURCE, f"macro {' and '.join(macros)}", then)]
    if not found and (fault := old_fault(entry, job)):
        return [Change(Reason.COMPILER, "run by an earlier kcache", f"may have got {fault} wrong")]
    return found


def compiler_change(old: str, compiler: Compiler) -> Change:
    new = compiler.tool + compiler.identity if compiler.missing else compiler.identity
    if short_name(old) != short_name(new):
        old, new = short_name(old), short_name(new)
    return Change(Reason.COMPILER, new, f"was {old}")


def request_changes(old: Request, job: Job, diffs: bool = False) -> Iterator[Change]:
    new = job.request
    if old.emit != new.emit:
        yield Change(Reason.OUTPUT, new.emit, f"was {old.emit}")
    if old.arch.partition("_")[2] != new.arch.partition("_")[2]:
        yield Change(Reason.TARGET, new.arch, f"was {old.arch}")
    if old.source != new.source:
        name = display_path(job.context.file or job.context.line) or job.name
        diff = unified(name, old.source, new.source) if diffs else ""
        yield Change(Reason.SOURCE, name, "changed", diff)
    yield from _option_changes(old.options, new.options)
    for name in sorted({*old.name_expressions} ^ {*new.name_expressions}):
        change = "added" if name in new.name_expressions else "removed"
        yield Change(Reason.NAME_EXPRESSION, name, change)
    before, after = dict(old.headers), dict(new.headers)
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            diff = unified(name, before.get(name, ""), after.get(name, "")) if diffs else ""
            yield Change(Reason.HEADER, name, "changed", diff)
    for name in sorted({name for name, _ in {*old.binaries} ^ {*new.binaries}}):
        if old.arch == new.arch:  # for another target, a link's inputs always differ
            yield Change(Reason.SOURCE, f"of input {name}", "changed")
    if old.paths and new.paths and old.paths != new.paths:
        name = display_path(job.context.file) or job.name
        yield Change(Reason.PATH, name, "moved, and debug builds hold paths")


def _option_changes(old: tuple[str, ...], new: tuple[str, ...]) -> Iterator[Change]:
    removed = {option.partition("=")[0]: option for option in old if option not in new}
    for option in new:
        if option not in old:
            was = removed.pop(option.partition("=")[0], None)
            yield Change(Reason.OPTION, option, f"was {was}" if was else "added")
    for option in removed.values():
        yield Change(Reason.OPTION, option, "removed")
    if old != new and set(old) == set(new):
        yield Change(Reason.OPTION, "order", "changed")


def _header_change(entry: Entry, mismatch: Mismatch, replay: Replay, diffs: bool) -> Change:
    lookup, problem, path, hidden = mismatch
    copy, name = entry.inputs.copies.get(lookup.found), display_path(path)
    if problem is Difference.MISSING:
        return Change(Reason.HEADER, lookup.spelling, "is no longer found")
    if problem is Difference.APPEARED:
        return Change(Reason.HEADER, name, "is new, where nothing was found before")
    if problem is Difference.RENAMED:
        return Change(Reason.PATH, name, f"was {lookup.spelling}, and the code holds that name")
    if problem is Difference.RESPELLED:
        subject = f"of the call ({lookup.kind})"
        return Change(Reason.PATH, subject, "changed, and the result shows it")
    if problem is Difference.RELINKED:
        return Change(Reason.HEADER, name, "moved, or is linked differently")
    diff = ""
    if diffs and copy and (file := replay.at(path)):
        with suppress(UsageError):
            diff = unified(name, copy.text, text.decode(text.canonical(file.raw, path)))
    return Change(
        Reason.HEADER, name, f"shadows {display_path(hidden)}" if hidden else "changed", diff
    )
