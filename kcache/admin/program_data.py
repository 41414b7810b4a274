"""Keep artifacts that hold a program's arrays from leaving the machine unasked."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from kcache.model.artifact import Artifact
from kcache.store.files import Address, Artifacts
from kcache.store.old_formats import artifacts as legacy_artifacts
from kcache.util import units
from kcache.util.errors import DamagedError, KcacheError

_MOST_NAMED = 10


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
                if head.has_data or (whole and legacy_artifacts.may_have_data(whole)):
                    yield head
