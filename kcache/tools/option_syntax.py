"""Helpers for the option syntax that NVRTC and nvcc share."""

from collections.abc import Iterable

from kcache.util import text
from kcache.util.errors import UsageError


def spellings(table: str) -> dict[str, str]:
    """Map each spelling in a table like `--std -std | -G --device-debug` to its row's first."""
    rows = [row.split() for row in table.split("|")]
    return {spelling: row[0] for row in rows for spelling in row}


def values_of(options: Iterable[str], flag: str) -> list[str]:
    """Return the values that canonical options give to a flag."""
    return [option[len(flag) + 1 :] for option in options if option.startswith(f"{flag}=")]


def embeds_paths(options: Iterable[str]) -> bool:
    """Return whether canonical options ask for debug information, which holds file paths."""
    return not {"--device-debug", "--generate-line-info"}.isdisjoint(options)


def check_c_strings(*words: str) -> None:
    """Raise UsageError for a word that can't be passed to a compiler as a C string."""
    for word in words:
        if b"\0" in text.checked(word, repr(word)):
            raise UsageError(f"{word!r} holds a NUL character")
