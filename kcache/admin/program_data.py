"""Keep artifacts that hold a program's arrays from leaving the machine unasked."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from kcache.model.artifact import Artifact, Kind
from kcache.store.files import Address, Artifacts
from kcache.util import units
from kcache.util.errors import DamagedError, KcacheError

_MOST_NAMED = 10
# In a serialized HLO module: the opcode of a constant, then its shape's type and any dimensions.
_HLO_CONSTANT = re.compile(rb"(?s)\x12\x08constant\x1a.\x10.(?:\x1a([\x01-\x40])(.{1,64}))?")
_HLO_PARAMETER = b"\x12\x09parameter"
_MOST_OWN_ELEMENTS = 7


def refuse(files: Iterable[tuple[Artifacts, Address]]) -> None:
    """Raise KcacheError, with their names, if any of these artifacts holds a program's arrays."""
    if found := sorted({f"{each.name} ({each.key[:12]})" for each in _with_data(files)}):
        named = ", ".join(found[:_MOST_NAMED]) + (", ..." if len(found) > _MOST_NAMED else "")
        raise KcacheError(
            f"the program's arrays are built into {units.count(len(found), 'entry')}, so nothing"
            f" was written: {named}. Pass the arrays as arguments, or add --with-data to ship them"
        )


def _with_data(files: Iterable[tuple[Artifacts, Address]]) -> Iterator[Artifact]:
    for bucket, address in files:
        for head in bucket.heads([address]):
            with suppress(OSError, DamagedError):  # which the caller meets and reports
                whole = bucket.read(address) if head.is_legacy else None
                if head.has_data or (whole and _may_have_data(whole)):
                    yield head


def _may_have_data(legacy: Artifact) -> bool:
    """Judge an artifact of release 0.3.0, whose head does not say, by its bytes."""
    content = b"".join(legacy.files.values())
    if legacy.request.kind is not Kind.EXECUTABLE:
        return legacy.is_host_code and b"_load_from_bytes" in content  # a pickled tensor
    shapes = [start[: size[0]] for size, start in _HLO_CONSTANT.findall(content) if size]
    # A dimension of 128 or more takes several bytes, which only makes the product larger.
    is_readable = _HLO_PARAMETER in content or _HLO_CONSTANT.search(content)
    return not is_readable or any(math.prod(shape) > _MOST_OWN_ELEMENTS for shape in shapes)
