"""Helpers for the option syntax that NVRTC and nvcc share."""

from collections.abc import Iterable

from kcache.util import text
from kcache.util.errors import UsageError


def spellings(table: str) -> dict[str, str]:
    """Map each spelling of an option to its canonical one, which is the first in its row.

    `table` has rows separated by `|`, as in `--std -std | --device-debug -G`.
    """
    rows = [row.split() for row in table.split("|")]
    return {spelling: row[0] for row in rows for spelling in row}


def values_of(options: Iterable[str], flag: str) -> list[str]:
    """Return the VALUE of each option that has the form `flag=VALUE`, in order."""
    return [option[len(flag) + 1 :] for option in options if option.startswith(f"{flag}=")]


def embeds_paths(options: Iterable[str]) -> bool:
    """Return whether canonical options hold -G or -lineinfo, which put paths in the binary."""
    return not {"--device-debug", "--generate-line-info"}.isdisjoint(options)


def check_c_strings(*words: str) -> None:
    """Raise UsageError for a word that can't be passed to a compiler as a C string."""
    for word in words:
        if b"\0" in text.checked(word, repr(word)):
            raise UsageError(f"{word!r} holds a NUL character")
