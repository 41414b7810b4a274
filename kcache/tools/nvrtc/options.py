"""Parse NVRTC's options into one spelling and one order, with folders and targets split off.

Each option is in one of three classes:

recordable      known to write no file, so that a recording may hold it
cacheable       unknown to kcache: part of the key as it was written, but never recorded
passed through  not cached, since its output is not a binary or is a file outside the store
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from kcache.tools.base import Parsed
from kcache.tools.option_syntax import spellings, values_of
from kcache.util.errors import Cause, Uncacheable, UsageError

# These options are respelled and sorted. Each row is the canonical spelling, then the others.
# Adding a row would change the keys of stored entries, so new options go in _AS_WRITTEN.
_WITH_VALUE = """
    -D --define-macro | -U --undefine-macro | -I --include-path | --pre-include -include
    | --gpu-architecture -arch | --std -std | --ftz -ftz | --prec-sqrt -prec-sqrt
    | --prec-div -prec-div | --fmad -fmad | --dopt -dopt | --maxrregcount -maxrregcount
    | --relocatable-device-code -rdc | --ptxas-options -Xptxas | -Xcudafe
    | --diag-error -diag-error | --diag-suppress -diag-suppress | --diag-warn -diag-warn
    | --split-compile -split-compile | --Ofast-compile -Ofc | --jump-table-density -jtd
    | --frandom-seed -frandom-seed | --optimization-info -opt-info | --version-ident -dQ
    | --builtin-move-forward -builtin-move-forward
    | --builtin-initializer-list -builtin-initializer-list
    | --device-stack-protector -device-stack-protector
"""
_FLAGS = """
    --device-debug -G | --generate-line-info -lineinfo | --use_fast_math -use_fast_math
    | --dlink-time-opt -dlto | --device-as-default-execution-space -default-device
    | --extensible-whole-program -ewp | --disable-warnings -w | --restrict -restrict
    | --extra-device-vectorization -extra-device-vectorization | --device-int128 -device-int128
    | --device-float128 -device-float128 | --no-source-include -no-source-include
    | --minimal -minimal | --gen-opt-lto -gen-opt-lto | --display-error-number -err-no
    | --no-display-error-number -no-err-no
"""
# Recordable too, but they keep their spelling and their order.
_AS_WRITTEN = (
    r"--?(brief-diag(nostics)?|modify-stack-limit|warning-as-error|Werror|Wreorder|Wconversion"
    r"|fmax-errors|fno-signed-zeros|ffinite-math-only|utf-8|enable-tile|simt-only|default-tile"
    r"|tile-preview|diagnose-implicit-tile-var|pch-verbose|pch-messages"
    r"|instantiate-templates-in-pch)(=[\w,-]+)?"
    r"|\w[\w,-]*"  # the value of one of them, as a word of its own
)
_PASSED_THROUGH = re.compile(
    r"--?(time|fdevice-time-trace|(create|use)-pch|pch-dir|optix-ir|fdevice-syntax-only"
    r"|use-bundled-headers|tile-only)(=|$)"
)
# kcache decides these itself, and so drops them. The value is the first NVRTC to accept each.
SPEED_HINTS = {"--pch": (12, 8), "-pch": (12, 8), "--no-cache": (12, 9), "-no-cache": (12, 9)}
_RECORDABLE_FOR_THE_FRONT_END = (
    r"-Xcudafe=--(diag_(suppress|warning|error|remark)=[\w,]+|display_error_number)"
)

RELOCATABLE = "--relocatable-device-code=true"
LTO = "--dlink-time-opt"

_WHOLE_PROGRAM = "--relocatable-device-code=false"
_RELOCATABLE_WORDS = {"-dc", "--device-c", "-rdc=true", RELOCATABLE}
_WHOLE_PROGRAM_WORDS = {"-dw", "--device-w", "-rdc=false", _WHOLE_PROGRAM}
# A later value of the same option replaces these. A wrong value stays, for NVRTC to refuse.
_REPLACEABLE = re.compile(
    r"--std=c\+\+(03|11|14|17|20)|--(ftz|relocatable-device-code)=(true|false)"
)
_CUMULATIVE = ("-D", "-U", "-I", "--pre-include", "--ptxas-options", "-Xcudafe", "--diag-suppress")
_SPACE = " \t\n\r\f\v"


_VALUED = spellings(_WITH_VALUE)
_KNOWN = _VALUED | spellings(_FLAGS)


def parse(arguments: Iterable[str]) -> Parsed:
    """Split off `-I` and `-arch`, and put the rest in canonical form."""
    return _parse(tuple(arguments))


@lru_cache(256)  # a program's kernels mostly have the same options
def _parse(arguments: tuple[str, ...]) -> Parsed:
    options: list[str] = []
    folders: list[str] = []
    targets: list[str] = []
    for flag, value in _flags_and_values(_words(arguments)):
        if value is None:
            options.append(flag)
        elif flag == "-I":
            folders.append(value)
        elif flag == "--gpu-architecture":
            targets.append(value)
        elif flag in ("-D", "-U"):
            is_bare = flag == "-D" and re.fullmatch(r"[\w$]+(\([^=]*\))?", value)
            options.append(flag + value + ("=1" if is_bare else ""))
        else:
            replaced = filter(_REPLACEABLE.fullmatch, options)
            gone = {option for option in replaced if option.startswith(f"{flag}=")}
            options = [*(option for option in options if option not in gone), f"{flag}={value}"]
    if "-" in folders:
        raise UsageError("kcache can't follow includes under -I-; leave the option out")
    return Parsed(tuple(sorted(options, key=_rank)), tuple(folders), tuple(targets))


def _words(arguments: tuple[str, ...]) -> list[str]:
    """Strip the arguments, unify the spellings of -dc and -dw, and drop SPEED_HINTS.

    Raise UsageError for a NUL character, and Uncacheable for an option that is passed through.
    """
    words = [word for argument in arguments if (word := argument.strip(_SPACE))]
    for word in words:
        if "\0" in word:
            raise UsageError(f"the option {word!r} holds a NUL character")
        if _PASSED_THROUGH.match(word):
            cause = Cause.OWN_PCH if "pch" in word.partition("=")[0] else Cause.OUTPUT
            raise Uncacheable(cause, f"what {word} makes can't be cached; leave the option out")
    for same, contrary, meaning in (
        (_RELOCATABLE_WORDS, _WHOLE_PROGRAM_WORDS, RELOCATABLE),
        (_WHOLE_PROGRAM_WORDS, _RELOCATABLE_WORDS, _WHOLE_PROGRAM),
    ):
        if contrary.isdisjoint(words):  # NVRTC refuses -dc beside its opposite
            words = [meaning if word in same else word for word in words]
    return [word for word in words if word not in SPEED_HINTS]


def _flags_and_values(words: list[str]) -> Iterator[tuple[str, str | None]]:
    """Yield each option's canonical flag and value. The value is None if it takes none.

    An unknown word is yielded whole, also with None.
    """
    rest = iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        if word[:2] in ("-D", "-U", "-I") and len(name) > 2:
            name, equals, value = word[:2], "=", word[2:].lstrip(_SPACE)
        if name not in _VALUED:
            yield _KNOWN.get(word, word), None
        elif not (value := value if equals else next(rest, "")):
            raise UsageError(f"the option {word} needs a value")
        elif _VALUED[name] in ("-D", "-U") and value[0] in f"={_SPACE}":
            raise UsageError(f"the option {word} names no macro")
        else:
            yield _VALUED[name], value


def _rank(option: str) -> tuple[int, str]:
    """Return a sort key. Options that may affect each other tie, and so keep their order."""
    if option[:2] in ("-D", "-U"):
        return 0, re.split(r"[=(]", option[2:])[0]
    name = option.partition("=")[0]
    if name in _KNOWN and not re.search("-diag-|error-number|Xcudafe", name):
        return 1, name
    return 2, ""


def is_verbatim(arguments: tuple[str, ...]) -> bool:
    """Return whether the arguments have one target, and each parses to exactly one item.

    It is False if parsing drops an argument, or joins two, as it does a flag and a separate value.
    """
    options, folders, targets = _parse(arguments)
    return len(targets) == 1 and len(options) + len(folders) + 1 == len(arguments)


def repeats_any(arguments: tuple[str, ...]) -> bool:
    """Return whether a known option that takes a value is given twice, unless in `_CUMULATIVE`.

    The canonical form may have it once, but NVRTC warns of two values, and its early releases
    refuse even the same value twice.
    """
    pairs = _flags_and_values(_words(arguments))
    flags = [flag for flag, value in pairs if value and flag not in _CUMULATIVE]
    return len(set(flags)) < len(flags)


def may_use_cwd(options: tuple[str, ...]) -> bool:
    """Return whether the options include any `--pre-include`, or one that is not recordable.

    Either may make NVRTC look for files in the working directory.
    """
    return bool(values_of(options, "--pre-include")) or not all(map(is_recordable, options))


def is_relocatable(options: Iterable[str], emit: str) -> bool:
    return emit == "ltoir" or RELOCATABLE in options


@lru_cache(256)
def is_recordable(option: str) -> bool:
    """Return whether a canonical option is known to write no file."""
    name = option.partition("=")[0]
    if name == "--ptxas-options":
        from kcache.tools import ptxas

        return bool(re.fullmatch(ptxas.HARMLESS_OPTIONS, option))
    if name == "-Xcudafe":
        return bool(re.fullmatch(_RECORDABLE_FOR_THE_FRONT_END, option))
    return option[:2] in ("-D", "-U") or name in _KNOWN or bool(re.fullmatch(_AS_WRITTEN, option))
