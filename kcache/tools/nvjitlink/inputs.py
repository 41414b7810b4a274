"""The `source` of a link's request: a list of its inputs in order, one a line.

    data cubin "cupy.ptx"
    file library "libcudadevrt.a"

The bytes of a `data` line are among the request's binaries, under the line's number from 0.
A `file` is looked for in the include context's folders, and is tracked like a header.
"""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from kcache.util import text
from kcache.util.errors import UsageError

KINDS = {1: "cubin", 2: "ptx", 3: "ltoir", 4: "fatbin", 5: "object", 6: "library", 10: "any"}

_LINE = rf'(data|file) ({"|".join(KINDS.values())}) (null|".*")'


class Input(NamedTuple):
    """One input of a link. `kind` is a value in KINDS; `name` is None for unnamed data."""

    kind: str
    name: str | None
    is_file: bool = False


def listed(inputs: Iterable[Input]) -> str:
    """Return the source that lists these inputs."""
    forms = {False: "data", True: "file"}
    return "".join(f"{forms[x.is_file]} {x.kind} {json.dumps(x.name)}\n" for x in inputs)


def read(source: str) -> list[Input]:
    """Parse a link's source. Raise UsageError for a malformed line."""
    return [_input(line) for line in source.splitlines()]


def _input(line: str) -> Input:
    try:
        if not (match := re.fullmatch(_LINE, line)):
            raise ValueError
        name, is_file = json.loads(match[3]), match[1] == "file"
        if b"\0" in text.encode(name or "") or (is_file and (not name or "/" in name)):
            raise ValueError
    except ValueError:
        raise UsageError(f"{line!r} names no input of a link") from None
    return Input(match[2], name, is_file)
