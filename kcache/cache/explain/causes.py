"""What the differences between two requests come down to, in plain words."""

import re
from collections import Counter
from collections.abc import Iterable

from kcache.model.reasons import Change, Reason
from kcache.model.request import Hints

_DEFINITION = re.compile(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)(.*)")
_TYPE_WORD = re.compile(
    r"bool|char|short|int|long|signed|unsigned|float|double|(__)?half|float16|(__nv_)?bfloat16"
    r"|u?int\d+_t|(u?(char|short|int|long)|float|double)[1-4]|size_t|ptrdiff_t|complex|[<>]"
)
_WORDS = {
    Reason.TARGET: "another GPU",
    Reason.COMPILER: "another build of the compiler",
    Reason.OUTPUT: "another kind of output",
    Reason.PATH: "another place",
}


def by_traits(old: str, new: str, hints: Hints) -> list[str]:
    """What the client knows its generated sources to differ in."""
    found = []
    for pattern, value, cause in hints.traits:
        before, after = re.findall(pattern, old), re.findall(pattern, new)
        if len(before) == len(after):
            changed = {now for then, now in zip(before, after, strict=True) if now != then}
        else:
            changed = set(after) - set(before) if before else set()
        if value in changed if value else changed:
            found.append(cause)
    return list(dict.fromkeys(found))


def of_variant(old: str, new: str) -> list[str]:
    """For a source that a program fills in. Empty unless it differs in macros and types alone."""
    before, after = (dict(_DEFINITION.findall(source)) for source in (old, new))
    rests = [_DEFINITION.sub("", source) for source in (old, new)]
    if before.keys() != after.keys() or not _differ_in_types_at_most(*rests):
        return []
    macros = [name for name in after if before[name] != after[name]]
    return [_another_value(macros)] * bool(macros) + ["another type"] * (rests[0] != rests[1])


def of_changes(changes: Iterable[Change]) -> list[str]:
    """For all but a change of the source."""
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
        elif kind in _WORDS:
            found.append(_WORDS[kind])
    if any(expressions.values()):
        is_type = all(expressions.values()) and _differ_in_types_at_most(*expressions.values())
        found.append("another type" if is_type else "another instance of a template")
    return list(dict.fromkeys(found + [_another_value(macros)] * bool(macros)))


def of_upgrades(upgrades: list[Change]) -> str:
    listed = "; ".join(dict.fromkeys(f"{each.input}, which {each.change}" for each in upgrades))
    return listed and f"an upgraded package: {listed}"


def differing_words(old: str, new: str) -> Counter[str]:
    """Those that one text has more often than the other."""
    lines = [set(text.split("\n")) for text in (old, new)]
    before, after = (
        Counter(re.findall(r"\w+|\S", "\n".join(own - other)))
        for own, other in (lines, lines[::-1])
    )
    return (before - after) + (after - before)


def _differ_in_types_at_most(old: str, new: str) -> bool:
    words = differing_words(old, new)
    return old == new or (bool(words) and all(map(_TYPE_WORD.fullmatch, words)))


def _another_value(macros: list[str]) -> str:
    names = sorted(set(macros))
    if len(names) == 1:
        return f"another value of the macro {names[0]}"
    return f"other values of the macros {', '.join(names[:4])}{', ...' * (len(names) > 4)}"
