"""The folders that a command names, and that may move without changing its result.

A request and its traced inputs have `%0`, `%1` and so on in their place. No such folder is inside
another, so a path means the same after a move, whichever option has led to it.
"""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

# The start of a path, up to any part that a depfile would quote or a compiler may tidy.
_PLAIN_START = re.compile(r"(/(?!\.\.?(/|$))[\w.+@~=-]+(?=/|$))+")
# A compiler finds these by itself, so they stay where they are when a project moves.
_FIXED = re.compile(r"/(usr(?!/src/)|lib\w*|s?bin|etc|dev|proc|sys)(/|$)")
_BELOW_A_PREFIX = r"/(s?bin|lib\w*|include|share|targets|nvvm|[\w.-]+-linux-[\w.-]+)(/|$)"


def outermost(folders: Iterable[str]) -> tuple[str, ...]:
    """Return those of these absolute folders that may move, and are inside none of the others."""
    starts = (match[0] for match in map(_PLAIN_START.match, folders) if match)
    found = dict.fromkeys(start for start in starts if not _FIXED.match(start))
    tops = (min((x for x in found if f"{each}/".startswith(f"{x}/")), key=len) for each in found)
    return tuple(dict.fromkeys(tops))


class Folders:
    """Converts between paths and their numbered form."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.paths = folders
        self._numbers = {folder: f"%{number}" for number, folder in enumerate(folders)}
        self._start = re.compile(f"(?:{'|'.join(map(re.escape, folders)) or '(?!)'})(?=/|$)")

    def numbered(self, path: str) -> str:
        if match := self._start.match(path):
            return self._numbers[match[0]] + path[match.end() :]
        return f"./{path}" if path[:1] == "%" else path

    def actual(self, numbered: str) -> str:
        """Return the path for a numbered one. If there is no such folder, no file has that path."""
        if numbered[:1] != "%":
            return numbered
        number, slash, rest = numbered[1:].partition("/")
        is_known = number.isdecimal() and int(number) < len(self.paths)
        return (self.paths[int(number)] if is_known else f"/dev/null/{number}") + slash + rest

    def holding(self, path: str) -> set[str]:
        """Return a set of the folder that holds `path`, or an empty one."""
        return {match[0]} if (match := self._start.match(path)) else set()

    def named_in(self, data: bytes) -> set[str]:
        return {folder for folder in self.paths if os.fsencode(folder) in data}


@lru_cache(16)
def installed(compiler: str) -> re.Pattern[str]:
    """Return a pattern for the paths that belong to a package, the system or this compiler."""
    own = [os.path.dirname(os.path.dirname(x)) for x in (compiler, os.path.realpath(compiler))]
    prefixes = dict.fromkeys([*own, sys.prefix, sys.base_prefix, "/usr/local", "/usr", ""])
    starts = "|".join([*map(re.escape, prefixes), r"/(usr/local|opt)/cuda[^/]*"])
    return re.compile(rf"({starts}){_BELOW_A_PREFIX}|/etc/|.*/(site|dist)-packages/")


def temporary(variables: Mapping[str, str]) -> str:
    return variables.get("TMPDIR", "").rstrip("/") or "/tmp"
