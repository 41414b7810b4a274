"""NVRTC's options in one spelling and one order, with the places taken out."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from kcache.errors import UsageError

# Every row is the spelling that is kept, then the others. Leading dashes don't tell them apart.
_WITH_VALUE = """
    -D define-macro | -U undefine-macro | -I include-path | --pre-include include
    | --gpu-architecture arch | --std | --ftz | --prec-sqrt | --prec-div | --fmad | --dopt
    | --maxrregcount | --relocatable-device-code rdc | --ptxas-options Xptxas | -Xcudafe
    | --diag-error | --diag-suppress | --diag-warn | --split-compile | --Ofast-compile Ofc
    | --jump-table-density jtd | --frandom-seed | --optimization-info opt-info | --version-ident dQ
    | --builtin-move-forward | --builtin-initializer-list | --device-stack-protector
"""
_FLAGS = """
    --device-debug G | --generate-line-info lineinfo | --use_fast_math | --dlink-time-opt dlto
    | --device-as-default-execution-space default-device | --extensible-whole-program ewp
    | --disable-warnings w | --restrict | --extra-device-vectorization | --device-int128
    | --device-float128 | --no-source-include | --minimal | --gen-opt-lto
    | --display-error-number err-no | --no-display-error-number no-err-no
"""


def _spellings(table: str) -> dict[str, str]:
    rows = [row.split() for row in table.split("|")]
    return {spelling.lstrip("-"): row[0] for row in rows for spelling in row}


_VALUED = _spellings(_WITH_VALUE)
_KNOWN = _VALUED | _spellings(_FLAGS)
_SHORTHANDS = {"dc": "true", "device-c": "true", "dw": "false", "device-w": "false"}
_LAST_WINS = ("--std", "--ftz", "--relocatable-device-code")
_SPEED_HINTS = ("pch", "no-cache")  # kcache decides these itself
_UNCACHEABLE = re.compile(
    r"--?(time|fdevice-time-trace|(create|use)-pch|pch-dir|optix-ir|fdevice-syntax-only)(=|$)"
)
_HARMLESS_PASSTHROUGH = re.compile(
    r"--ptxas-options=(-v|--verbose|-w|-O=?\d|--opt-level=\d|-Werror|--?warn[\w-]*|--disable-[\w-]+"
    r"|--?(d[ls]cm|f[ls]cm|(def|force)-(load|store)-cache|maxrregcount|fmad|register-usage-level"
    r"|allow-expensive-optimizations|minnctapersm|maxntid)=[\w,]+)"
    r"|-Xcudafe=--(diag_(suppress|warning|error|remark)=[\w,]+|display_error_number)"
)


class Parsed(NamedTuple):
    options: tuple[str, ...]
    folders: tuple[str, ...]
    target: str | None


def parse(arguments: Iterable[str]) -> Parsed:
    """Split off `-I` and `-arch`, and put the rest in canonical form."""
    return _parse(tuple(arguments))


@lru_cache(256)  # a program's kernels mostly have the same options
def _parse(arguments: tuple[str, ...]) -> Parsed:
    options: list[str] = []
    folders: list[str] = []
    target = None
    words = (word.strip() for word in arguments if word.strip())
    for word in words:
        if "\0" in word:
            raise UsageError(f"the option {word!r} holds a NUL character")
        if _UNCACHEABLE.match(word):
            raise UsageError(f"what {word} makes can't be cached; leave the option out")
        name, value = _split(word)
        if name in _SHORTHANDS:
            name, value = "rdc", _SHORTHANDS[name]
        flag = _KNOWN.get(name)
        if flag and name in _VALUED:
            value = value or next(words, "")
            if not value:
                raise UsageError(f"the option {word} needs a value")
        if flag == "-I":
            folders.append(value)
        elif flag == "--gpu-architecture":
            target = value
        elif flag in ("-D", "-U"):
            options.append(flag + value + ("=1" if flag == "-D" and "=" not in value else ""))
        elif name not in _SPEED_HINTS:
            if flag in _LAST_WINS:
                options = [option for option in options if not option.startswith(f"{flag}=")]
            options.append(word if not flag else f"{flag}={value}" if value else flag)
    return Parsed(tuple(sorted(options, key=_rank)), tuple(folders), target)


def _split(word: str) -> tuple[str, str]:
    if word[:2] in ("-D", "-U", "-I"):
        return word[1], word[2:].lstrip().removeprefix("=")
    match = re.fullmatch(r"--?([\w-]+)(?:=(.*))?", word, re.DOTALL)
    return (match[1], match[2] or "") if match else ("", "")


def _rank(option: str) -> tuple[int, str]:
    """Options that may affect each other rank equally, and so keep their order."""
    if option[:2] in ("-D", "-U"):
        return 0, re.split(r"[=(]", option[2:])[0]
    name = _split(option)[0]
    if name in _KNOWN and not re.search("^diag-|error-number|Xcudafe", name):
        return 1, name
    return 2, ""


def values(options: Iterable[str], flag: str) -> list[str]:
    return [option[len(flag) + 1 :] for option in options if option.startswith(f"{flag}=")]


def embeds_paths(options: Iterable[str]) -> bool:
    return any(option in ("--device-debug", "--generate-line-info") for option in options)


def is_harmless(option: str) -> bool:
    """Whether a canonical option is known to write no file."""
    name = _split(option)[0]
    if name in ("ptxas-options", "Xcudafe"):
        return bool(_HARMLESS_PASSTHROUGH.fullmatch(option))
    return name in _KNOWN
