"""Parse and format sizes, durations and counts."""

import re

from kcache.util.errors import UsageError

_QUANTITY = re.compile(r"\s*(\d{1,15}(?:\.\d+)?|\.\d+)\s*([A-Za-z]*)\s*", re.ASCII)
_SIZE_UNIT = re.compile(r"([kmgt])(i?)(b?)", re.IGNORECASE)
_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        1: "s sec secs second seconds",
        60: "min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        7 * 86400: "w wk week weeks",
        30 * 86400: "mo month months",
        365 * 86400: "y yr year years",
    }.items()
    for spelling in spellings.split()
}


def parse_size(text: str) -> int:
    """Return a size in bytes. As with `du` and `dd`, G and GiB count in 1024s and GB in 1000s."""
    if match := _QUANTITY.fullmatch(text):
        number, unit = float(match[1]), match[2]
        if unit.lower() in ("b", "byte", "bytes") or (number == 0 and not unit):
            return int(number)
        if not unit:
            raise UsageError(f"the size {text!r} needs a unit, as in {match[1]}G or {match[1]}B")
        if parts := _SIZE_UNIT.fullmatch(unit):
            base = 1000 if parts[3] and not parts[2] else 1024
            return int(number * base ** ("kmgt".index(parts[1].lower()) + 1))
    raise UsageError(f"{text!r} is not a size; write it as 500M, 5G or 1.5 GiB")


def parse_duration(text: str) -> float:
    """Return a duration in seconds."""
    if match := _QUANTITY.fullmatch(text):
        number, unit = match[1], match[2].lower()
        if unit in _SECONDS or (float(number) == 0 and not unit):
            return float(number) * _SECONDS.get(unit, 0)
        if unit == "m":
            raise UsageError(f"{text!r} is minutes or months; write {number}min or {number}mo")
        if not unit:
            raise UsageError(f"the time {text!r} needs a unit, as in {number}s or {number}d")
    raise UsageError(f"{text!r} is not a length of time; write it as 90s, 10min, 12h or 30d")


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def format_duration(seconds: float) -> str:
    for unit in ("d", "h", "min"):
        if seconds >= 2 * _SECONDS[unit]:
            return f"{seconds / _SECONDS[unit]:.0f} {unit}"
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"


def count(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 entry" or "2 entries"."""
    ending = "es" if noun.endswith("s") else "s"
    plural = noun[:-1] + "ies" if noun.endswith("y") else noun + ending
    return f"{number:,} {noun if number == 1 else plural}"
