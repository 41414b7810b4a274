"""Sum up the differences between two requests as a cause in plain words."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from kcache.cache.explain import comparison
from kcache.inputs import source_versions
from kcache.model.reasons import Change, Miss, Reason
from kcache.model.request import Hints, Job, SourceVersion
from kcache.util.diffs import changed_lines
from kcache.util.text import printable

_DEFINITION = re.compile(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)(.*)")
_TOKEN = re.compile(r"\w+|\S")
_TYPE_WORD = re.compile(
    r"bool|char|short|int|long|signed|unsigned|float|double|(__)?half|float16|(__nv_)?bfloat16"
    r"|u?int\d+_t|(u?(char|short|int|long)|float|double)[1-4]|size_t|ptrdiff_t|complex|[<>]"
)
_CAUSES = {
    Reason.TARGET: "another GPU",
    Reason.COMPILER: "another build of the compiler",
    Reason.OUTPUT: "another kind of output",
    Reason.PATH: "another place",
}


def classify(
    job: Job, old: str, old_versions: Sequence[SourceVersion], changes: list[Change]
) -> Miss:
    """Return a `Miss` that sums up `changes`, the job's differences from the nearest entry.

    `old` is that entry's source, and `old_versions` its package versions. A changed source is told
    apart as a new variant of the kernel, an edit or a package upgrade. `changes` can't be empty.
    """
    new = job.request.source
    is_changed_string = old != new and not (job.context.file or job.context.line)
    found = _by_traits(old, new, job.hints) if is_changed_string else []
    is_same_code = all(change.kind in (Reason.TARGET, Reason.COMPILER) for change in changes)
    upgraded = [] if is_same_code else upgrades(old_versions, job.context.versions)
    if upgraded and not found:
        return _miss([*upgraded, *changes], [of_upgrades(upgraded)])
    found = found or (_of_variant(old, new) if is_changed_string else [])
    # One function gives different IR for other arguments, so only an edit is a changed source.
    if is_changed_string and job.context.files and not _edits(old_versions, job.context.versions):
        found = ["other constants or types"]
    if found or (is_changed_string and job.is_generated):
        variant = Change(Reason.NEW, job.name, "is another variant", _source_diff(changes))
        changes = [variant, *(change for change in changes if change.kind is not Reason.SOURCE)]
    elif old != new:
        found = ["a changed source"]
    found += [*_of_changes(changes), of_upgrades(upgraded)]
    return _miss(changes, found)


def upgrades(then: Sequence[SourceVersion], now: Sequence[SourceVersion]) -> list[Change]:
    """Return a change for each package whose version differs between the lists, up or down."""
    current = {each.name: each.version for each in now if each.kind == "package"}
    return [
        source_versions.upgrade(old, current[old.name])
        for old in then
        if old.kind == "package" and old.name in current and old.version != current[old.name]
    ]


def _edits(then: Sequence[SourceVersion], now: Sequence[SourceVersion]) -> set[str]:
    """Return the hashes of the files in `now` that no file in `then` has."""
    return {each.version for each in now if each.kind == "file"} - {each.version for each in then}


def _source_diff(changes: list[Change]) -> str:
    return next(change.diff for change in changes if change.kind is Reason.SOURCE)


def _miss(changes: list[Change], found: list[str]) -> Miss:
    kind = changes[0].kind
    explanation = kind.value if kind is Reason.NEW else comparison.summary(changes)
    cause = " and ".join(dict.fromkeys(filter(None, found)))
    return Miss(kind, explanation, 0, cause, tuple(changes))


def describe(miss: Miss) -> str:
    """Return a miss as lines for an error message: its reason, cause and first differing lines."""
    lines = [f"{miss.explanation}."]
    if miss.cause:
        lines.append(f"The cause: {miss.cause}.")
    if diff := next((change.diff for change in miss.changes if change.diff), ""):
        lines.append(f"It differs from the entry {miss.nearest[:12]} in:")
        lines += [f"  {line}" for line in changed_lines(diff, 4)]
    return printable("\n".join(lines))


def _by_traits(old: str, new: str, hints: Hints) -> list[str]:
    """Return the causes in `hints.traits` whose pattern captures a changed value in `new`.

    Captures are compared by position if both sources have equally many. Otherwise a value has
    changed if `old` has captures and it is not among them. A row that gives a value counts only if
    a capture changed to that value.
    """
    found = []
    for pattern, value, cause in hints.traits:
        before, after = re.findall(pattern, old), re.findall(pattern, new)
        if len(before) == len(after):
            changed = {now for then, now in zip(before, after, strict=True) if now != then}
        else:
            changed = set(after) - set(before) if before else set()
        if changed and (not value or value in changed):
            found.append(cause)
    return list(dict.fromkeys(found))


def _of_variant(old: str, new: str) -> list[str]:
    """Return the causes if the sources differ only in `#define` values and types, or else []."""
    before, after = (dict(_DEFINITION.findall(source)) for source in (old, new))
    rests = [_DEFINITION.sub("", source) for source in (old, new)]
    if before.keys() != after.keys() or not _differ_in_types_at_most(*rests):
        return []
    macros = [name for name in after if before[name] != after[name]]
    found = [_another_value(macros)] if macros else []
    return found if rests[0] == rests[1] else [*found, "another type"]


def _of_changes(changes: Iterable[Change]) -> list[str]:
    """Return causes in plain words for the changes, except those to the source or a package."""
    found, macros = [], []
    expressions: dict[str, str] = {"added": "", "removed": ""}
    for kind, subject, change, _ in changes:
        if kind is Reason.OPTION and subject.startswith("-D"):
            macros.append(re.split("[=(]", subject[2:])[0])
        elif kind is Reason.OPTION:
            found.append("other options")
        elif kind is Reason.NAME_EXPRESSION:
            expressions[change] += f"{subject}\n"
        elif kind is Reason.HEADER:
            found.append("a changed header")
        elif kind in _CAUSES:
            found.append(_CAUSES[kind])
    if any(expressions.values()):
        is_type = all(expressions.values()) and _differ_in_types_at_most(*expressions.values())
        found.append("another type" if is_type else "another instance of a template")
    if macros:
        found.append(_another_value(macros))
    return list(dict.fromkeys(found))


def of_upgrades(upgrades: list[Change]) -> str:
    listed = "; ".join(dict.fromkeys(f"{each.input}, which {each.change}" for each in upgrades))
    return f"an upgraded package: {listed}" if listed else ""


def differing_words(old: str, new: str) -> Counter[str]:
    """Return by how much each token's count differs between the texts, ignoring shared lines."""
    old_lines, new_lines = set(old.split("\n")), set(new.split("\n"))
    before = Counter(_TOKEN.findall("\n".join(old_lines - new_lines)))
    after = Counter(_TOKEN.findall("\n".join(new_lines - old_lines)))
    return (before - after) + (after - before)


def _differ_in_types_at_most(old: str, new: str) -> bool:
    words = differing_words(old, new)
    return old == new or (bool(words) and all(map(_TYPE_WORD.fullmatch, words)))


def _another_value(macros: list[str]) -> str:
    names = sorted(set(macros))
    if len(names) == 1:
        return f"another value of the macro {names[0]}"
    more = ", ..." if len(names) > 4 else ""
    return f"other values of the macros {', '.join(names[:4])}{more}"
