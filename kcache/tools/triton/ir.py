"""Take the paths out of the text of Triton's IR, and put them back.

The IR gives each operation's place, as in `loc("/srv/app.py":12:4)`. A request has the file's
number in place of the path, as in `loc("0":12:4)`, so that a moved file still hits.
"""

import os
import re
from collections.abc import Sequence

_PLACE = re.compile(r'(?<=[( \[])"((?:[^"\\\n]|\\.)*)"(?=:\d+:\d+)')
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|\\)")
_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\]')


def without_paths(ir: str) -> tuple[str, tuple[str, ...]]:
    """Return the IR with a number in place of each path, and the paths in that order."""
    numbers: dict[str, int] = {}
    numbered = _PLACE.sub(lambda place: f'"{numbers.setdefault(place[1], len(numbers))}"', ir)
    return numbered, tuple(map(_unescaped, numbers))


def with_paths(ir: str, paths: Sequence[str]) -> str:
    """Undo `without_paths`. A number that has no path stays as it is."""
    escaped = {str(number): _escaped(path) for number, path in enumerate(paths)}
    return _PLACE.sub(lambda place: f'"{escaped.get(place[1], place[1])}"', ir)


def _unescaped(literal: str) -> str:
    def byte(escape: re.Match[bytes]) -> bytes:
        return escape[1] if escape[1] == b"\\" else bytes.fromhex(escape[1].decode())

    return os.fsdecode(_ESCAPE.sub(byte, literal.encode()))


def _escaped(path: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda byte: b"\\%02X" % byte[0][0], os.fsencode(path)).decode()
