"""Why an entry does not answer a request: a comparison of its inputs with today's."""

import os
from collections.abc import Iterator
from contextlib import suppress

from kcache.model.entry import Change, Entry
from kcache.model.request import Job, Request
from kcache.support import text
from kcache.support.errors import UsageError
from kcache.tools.includes import Checker, Mismatch, Replay
from kcache.tools.nvrtc.doubts import Doubts

NEW = "new"


def shown(path: str) -> str:
    """A path as short as it can be from here."""
    with suppress(OSError):
        return path.removeprefix(f"{os.getcwd()}/")
    return path


def reason(changes: list[Change]) -> str:
    more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
    return "; ".join(map(str, changes[:3])) + more if changes else NEW


def nearest(entries: list[Entry], job: Job, compiler: str, checker: Checker) -> list[Change]:
    """The changes since whichever of `entries` has the fewest. Earlier ones win a tie."""
    found = filter(None, (changes(entry, job, compiler, checker) for entry in entries))
    best: list[Change] = min(found, key=lambda c: (c[0].kind == "target", len(c)), default=[])
    if best and best[0].kind == "target":
        alike = {
            entry.arch for entry in entries if entry.source_digest == job.request.source_digest
        }
        if alike:
            best[0] = best[0]._replace(change=f"is not built, only {', '.join(sorted(alike))}")
    return best


def changes(
    entry: Entry, job: Job, compiler: str, checker: Checker, diffs: bool = False
) -> list[Change]:
    found = list(_request_changes(entry.inputs.request, job, diffs))
    if entry.compiler != compiler:
        found.append(Change("compiler", *_compiler_change(entry.compiler, compiler)))
    replay = checker.replay(job.site)
    headers: dict[str, Change] = {}
    for mismatch in replay.mismatches(entry.inputs.includes):
        change = _header_change(entry, mismatch, replay, diffs)
        headers.setdefault(change.input, change)
    found += headers.values()
    if not found and (doubt := Doubts().about(entry, job)):
        found.append(Change("compiler", "run by kcache 0.1.0", f"may have got {doubt} wrong"))
    return found


def _compiler_change(old: str, new: str) -> tuple[str, str]:
    old_name, new_name = old.partition(" (")[0], new.partition(" (")[0]
    return (new, f"was {old}") if old_name == new_name else (new_name, f"was {old_name}")


def _request_changes(old: Request, job: Job, diffs: bool) -> Iterator[Change]:
    new = job.request
    if old.emit != new.emit:
        yield Change("output", new.emit, f"was {old.emit}")
    if old.arch.partition("_")[2] != new.arch.partition("_")[2]:
        yield Change("target", new.arch, f"was {old.arch}")
    if old.source != new.source:
        name = shown(job.site.file) or job.name
        yield Change(
            "source", name, "changed", _diff(name, old.source, new.source) if diffs else ""
        )
    yield from _option_changes(old.options, new.options)
    for name in sorted({*old.name_expressions} ^ {*new.name_expressions}):
        yield Change(
            "name expression", name, "added" if name in new.name_expressions else "removed"
        )
    before, after = dict(old.headers), dict(new.headers)
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            yield Change("header", name, "changed")
    if old.paths and new.paths and old.paths != new.paths:
        yield Change("path", shown(job.site.file) or job.name, "moved, and debug builds hold paths")


def _option_changes(old: tuple[str, ...], new: tuple[str, ...]) -> Iterator[Change]:
    removed = {option.partition("=")[0]: option for option in old if option not in new}
    for option in new:
        if option not in old:
            was = removed.pop(option.partition("=")[0], None)
            yield Change("option", option, f"was {was}" if was else "added")
    for option in removed.values():
        yield Change("option", option, "removed")
    if old != new and set(old) == set(new):
        yield Change("option", "order", "changed")


def _header_change(entry: Entry, mismatch: Mismatch, replay: Replay, diffs: bool) -> Change:
    lookup, problem, path, hidden = mismatch
    copy, name = entry.inputs.copies.get(lookup.found), shown(path)
    if problem == "missing":
        return Change("header", lookup.spelling, "is no longer found")
    if problem == "appeared":
        return Change("header", name, "is new, where nothing was found before")
    if problem == "renamed":
        return Change("path", name, f"was {lookup.spelling}, and relocatable code holds that name")
    if problem == "relinked":
        return Change("header", name, "moved, or is linked differently")
    diff = ""
    if diffs and copy and (file := replay.at(path)):
        with suppress(UsageError):
            diff = _diff(name, copy.text, text.decode(text.canonical(file.raw, path)))
    return Change("header", name, f"shadows {shown(hidden)}" if hidden else "changed", diff)


def _diff(name: str, old: str, new: str) -> str:
    import difflib

    sides = (version.removesuffix("\n").split("\n") for version in (old, new))
    lines = difflib.unified_diff(
        next(sides), next(sides), f"{name} (built)", f"{name} (now)", lineterm=""
    )
    return "\n".join(lines)
