"""Keep entries that hold a program's arrays from leaving the machine unasked."""

from collections.abc import Iterable
from contextlib import suppress

from kcache.model.entry import Entry
from kcache.store.old_formats import faults
from kcache.util import units
from kcache.util.errors import DamagedError, KcacheError

_MOST_NAMED = 10


def refuse(entries: Iterable[Entry]) -> None:
    """Raise KcacheError, with their names, if any of these entries holds a program's arrays."""
    if found := sorted({f"{each.name} ({each.key[:12]})" for each in entries if _has_data(each)}):
        named = ", ".join(found[:_MOST_NAMED]) + (", ..." if len(found) > _MOST_NAMED else "")
        raise KcacheError(
            f"the program's arrays are built into {units.count(len(found), 'entry')}, so nothing"
            f" was written: {named}. Pass the arrays as arguments, or add --with-data to ship them"
        )


def _has_data(entry: Entry) -> bool:
    with suppress(OSError, DamagedError):  # which the caller meets and reports
        return entry.has_data or faults.may_have_data(entry)
    return False
