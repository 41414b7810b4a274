"""Parse nvcc's options into one spelling and one order, with folders and targets split off.

nvcc has options that run programs or write files, and it hands its arguments to a shell. So it gets
only the options that are listed here, and a recording may hold only the harmless ones among them.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from kcache.tools import ptxas
from kcache.tools.base import Parsed
from kcache.tools.option_syntax import spellings
from kcache.util.errors import UsageError

# Each row is an option's canonical spelling, then its other spellings.
_WITH_VALUE = """
    -D --define-macro | -U --undefine-macro | -I --include-path | --pre-include -include
    | --system-include -isystem | --gpu-architecture -arch | --std -std | --optimize -O
    | --ftz -ftz | --prec-sqrt -prec-sqrt | --prec-div -prec-div | --fmad -fmad | --dopt -dopt
    | --maxrregcount -maxrregcount | --relocatable-device-code -rdc | --entries -e
    | --diag-error -diag-error | --diag-suppress -diag-suppress | --diag-warn -diag-warn
    | --Werror -Werror | --brief-diagnostics -brief-diag | --optimization-info -opt-info
    | --split-compile -split-compile | --threads -t | --Ofast-compile -Ofc | --machine -m
    | --jump-table-density -jtd | --frandom-seed -frandom-seed | --default-stream -default-stream
    | --ftemplate-depth -ftemplate-depth | --ftemplate-backtrace-limit -ftemplate-backtrace-limit
    | --device-stack-protector -device-stack-protector | --cudadevrt -cudadevrt | --cudart -cudart
    | --static-global-template-stub -static-global-template-stub
    | --device-entity-has-hidden-visibility -device-entity-has-hidden-visibility
    | --ptxas-options -Xptxas | -Xcudafe | --compiler-options -Xcompiler | --compiler-bindir -ccbin
"""
_FLAGS = """
    --device-debug -G | --debug -g | --generate-line-info -lineinfo | --use_fast_math -use_fast_math
    | --device-c -dc | --disable-warnings -w | --restrict -restrict | --m64 -m64
    | --expt-relaxed-constexpr -expt-relaxed-constexpr | --no-exceptions -noeh
    | --extended-lambda -extended-lambda --expt-extended-lambda -expt-extended-lambda
    | --extra-device-vectorization -extra-device-vectorization | --resource-usage -res-usage
    | --extensible-whole-program -ewp | --keep-device-functions -keep-device-functions
    | --allow-unsupported-compiler -allow-unsupported-compiler | --Wreorder -Wreorder
    | --display-error-number -err-no | --no-display-error-number -no-err-no
    | --no-host-device-initializer-list -nohdinitlist
    | --no-host-device-move-forward -nohdmoveforward
    | --Wno-deprecated-gpu-targets -Wno-deprecated-gpu-targets
    | --Wno-deprecated-declarations -Wno-deprecated-declarations
    | --Wmissing-launch-bounds -Wmissing-launch-bounds
    | --Wdefault-stream-launch -Wdefault-stream-launch
"""
_PLAIN = r"""[^$`"'\\,\n]"""  # a character that is special to neither nvcc nor the shell
# A comma starts another macro. gcc takes a word that starts with @ for a file of more options.
_MACRO_TEXT = r'(?:[^$`"\\\n,]|\\,|,(?=[A-Za-z_]))'
_FOR_GCC = (
    r"(-[wg]|-O\w?|-std=[\w+]+|-pthread|-[DU]\w[\w=.]*|-m[\w=.+-]+|-W[\w=+-]{2,}"
    r"|-f(no-)?(PIC|pic|openmp|permissive|fast-math|exceptions|rtti|strict-aliasing|(un)?signed-char"
    r"|visibility=\w+|stack-protector[\w-]*|omit-frame-pointer|diagnostics-color(=\w+)?))"
)
# The accepted values of each option. An option that is not listed here takes `_WORDS`.
_VALUES = {
    "-D": rf'[A-Za-z_]{_MACRO_TEXT}*(?:(?<==)"{_MACRO_TEXT}*")?',
    "-I": f"{_PLAIN}+",
    "--pre-include": f"(?![ @]){_PLAIN}+",
    "--system-include": f"/{_PLAIN}*",
    "--compiler-bindir": f"(?![ @]){_PLAIN}+",
    "--ptxas-options": ptxas.HARMLESS_OPTIONS.partition("=")[2],
    "-Xcudafe": r"--(diag_(suppress|warning|error|remark)=\w+|display_error_number)",
    "--compiler-options": f"{_FOR_GCC}([, ]{_FOR_GCC})*",
}
_WORDS = r"\w[\w+,-]*"
_NOT_RECORDABLE = ("--compiler-bindir=", "--compiler-options=")
_LISTS = ("-I", "--pre-include", "--system-include")

SEPARATE = "--device-c"
# The name that nvcc gets for every source, so that the real name is not an input. No header has
# this name.
SOURCE_NAME = "__kernel__.cu"


VALUED, UNVALUED = spellings(_WITH_VALUE), spellings(_FLAGS)


def parse(arguments: Iterable[str]) -> Parsed:
    return _parse(tuple(arguments))


@lru_cache(256)  # a program's kernels mostly have the same options
def _parse(arguments: tuple[str, ...]) -> Parsed:
    options: list[str] = []
    places: dict[str, list[str]] = {"-I": [], "--gpu-architecture": []}
    for flag, value in _flags_and_values(arguments):
        if flag in places:
            places[flag].append(value)
        elif flag == SEPARATE or (flag, value) == ("--relocatable-device-code", "true"):
            if SEPARATE not in options:
                options.append(SEPARATE)
        elif flag in ("-D", "-U"):
            is_bare = flag == "-D" and value.isidentifier()
            options.append(flag + value + ("=1" if is_bare else ""))
        else:
            options.append(f"{flag}={value}" if value else flag)
    has_lists = any(option[:2] in ("-D", "-U") and "," in option for option in options)
    options.sort(key=lambda option: _rank(option, has_lists))
    return Parsed(tuple(options), tuple(places["-I"]), tuple(places["--gpu-architecture"]))


def _flags_and_values(arguments: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    rest = iter(arguments)
    for word in rest:
        name, equals, value = word.partition("=")
        if re.fullmatch(r"-[DUI].+|-O\d", name):
            name, equals, value = word[:2], "=", word[2:]
        if word in UNVALUED:
            yield UNVALUED[word], ""
            continue
        if name not in VALUED:
            raise UsageError(f"kcache can't tell what nvcc would read, write or run for {word}")
        flag, value = VALUED[name], value if equals else next(rest, "")
        for each in value.split(",") if flag in _LISTS else [value]:
            if "\0" in each or not re.fullmatch(_VALUES.get(flag, _WORDS), each):
                raise UsageError(f"kcache can't tell what nvcc would do for {name} with {value!r}")
            yield flag, each


def _rank(option: str, has_lists: bool) -> tuple[int, str]:
    """Return a sort key. Options that may affect each other tie, and so keep their order."""
    if option[:2] in ("-D", "-U"):
        return 0, "" if has_lists else re.split(r"[=(]", option[2:])[0]
    name = option.partition("=")[0]
    return (2, "") if re.search("-diag-|error-number|Xcudafe|^--m(64|achine)", name) else (1, name)


def as_arguments(options: Iterable[str]) -> Iterator[str]:
    for option in options:  # nvcc takes -Xcudafe and its value only as two words
        yield from option.split("=", 1) if option.startswith("-Xcudafe=") else [option]


def check_folder(folder: str) -> None:
    if not re.fullmatch(_VALUES["-I"], folder):
        raise UsageError(f"nvcc would misread the name of the folder {folder!r}")


def is_recordable(option: str) -> bool:
    try:
        return parse([option]).options == (option,) and not option.startswith(_NOT_RECORDABLE)
    except UsageError:
        return False
