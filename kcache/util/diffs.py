"""The difference between two texts, short enough for an error message."""

import difflib
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest

_CONTEXT = 3  # lines
_MAX_COMPARED = 2000  # lines; comparing takes quadratic time at worst
_WIDTH = 100  # a longer line is shortened to the part that differs
_MARGIN = 24  # characters that are kept on each side of a difference
_HUNK = re.compile(r"([-+])(\d+)")


def unified(name: str, old: str, new: str) -> str:
    """Return a unified diff of the file `name`, with long lines shortened; "" if no line differs.

    If the part that differs is very long, only its start is compared, and the last line is "...".
    """
    before, after = (text.removesuffix("\n").split("\n") for text in (old, new))
    start = max(0, _common_length(before, after) - _CONTEXT)
    end = _common_length(before[start:][::-1], after[start:][::-1])
    sides = [side[start : len(side) - max(0, end - 2 * _CONTEXT)] for side in (before, after)]
    labels = (f"{name} (built)", f"{name} (now)")
    first, second = (side[:_MAX_COMPARED] for side in sides)
    lines = list(difflib.unified_diff(first, second, *labels, n=_CONTEXT, lineterm=""))
    body = [
        _HUNK.sub(lambda m: f"{m[1]}{int(m[2]) + start}", line) if line[0] == "@" else line
        for line in _shorten_lines(lines[2:])
    ]
    is_whole = max(map(len, sides)) <= _MAX_COMPARED
    return "\n".join(lines[:2] + body + ([] if is_whole else ["..."]))


def changed_lines(diff: str, most: int) -> list[str]:
    """Return a diff's first `most` removed lines, then its first `most` added lines.

    A last item "..." means that there were more.
    """
    body = diff.split("\n")[2:]
    removed, added = ([line for line in body if line[:1] == sign] for sign in "-+")
    is_whole = max(len(removed), len(added)) <= most
    return removed[:most] + added[:most] + ([] if is_whole else ["..."])


def shortened(diff: str, most: int) -> str:
    lines = diff.split("\n")
    return diff if len(lines) <= most else "\n".join([*lines[:most], "..."])


def _common_length(one: Sequence[str], other: Sequence[str]) -> int:
    pairs = zip(one, other, strict=False)
    return next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(one), len(other)))


def _shorten_lines(lines: list[str]) -> Iterator[str]:
    """Shorten a diff's long lines, comparing each removed line with the line that replaced it."""
    for is_changed, group in groupby(lines, lambda line: line[0] in "-+"):
        if not is_changed:
            yield from (line[0] + _differing_part(line[1:], "") for line in group)
            continue
        block = list(group)
        removed, added = ([line[1:] for line in block if line[0] == sign] for sign in "-+")
        for sign, own, others in (("-", removed, added), ("+", added, removed)):
            pairs = zip_longest(own, others[: len(own)], fillvalue="")
            yield from (sign + _differing_part(line, other) for line, other in pairs)


def _differing_part(line: str, other: str) -> str:
    if max(len(line), len(other)) <= _WIDTH:
        return line
    start = _common_length(line, other)
    end = len(line) - _common_length(line[start:][::-1], other[start:][::-1])
    start = max(0, start - _MARGIN)
    end = min(end + _MARGIN, start + _WIDTH)
    prefix = "..." if start > 0 else ""
    suffix = "..." if end < len(line) else ""
    return prefix + line[start:end] + suffix
