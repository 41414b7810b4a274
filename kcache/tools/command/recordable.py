"""What a recorded command may hold: only what is known to run no other program.

A recording is data that anyone may have written. nvcc hands its arguments to a shell, and gcc can
be told to run programs by an option, a variable or a `specs` file.
"""

import os
import re

from kcache.tools import ptxas
from kcache.tools.command.arguments import FILE, Option
from kcache.tools.nvcc import options as nvcc_options
from kcache.util.errors import UsageError

STREAMS = "(output)"  # a variable in name only: where the command's stdout and stderr go
# The variables that a recording may set as it likes. Any other must have the same value in `warm`.
HARMLESS_VARIABLES = {
    STREAMS: "merged|separate",
    **dict.fromkeys(("LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "LC_MESSAGES"), r"[\w.:@-]*"),
    **dict.fromkeys(("COLUMNS", "SOURCE_DATE_EPOCH"), r"\d*"),
}

PATH = r"(?![-@ ])[\w ./+@=~%:-]+"
_FEATURES = """
    PIC pic PIE pie openmp openmp-simd permissive concepts exceptions rtti strict-aliasing wrapv
    signed-char unsigned-char omit-frame-pointer plt common builtin inline unroll-loops fast-math
    trapping-math unsafe-math-optimizations finite-math-only signed-zeros math-errno tree-vectorize
    tree-loop-vectorize function-sections data-sections semantic-interposition sized-deallocation
    stack-protector stack-protector-strong stack-protector-all visibility-inlines-hidden
    diagnostics-color gnu-unique
"""
_SETTINGS = "visibility|diagnostics-color|fp-contract|excess-precision|abi-version|template-depth"
_GCC_FLAG = (
    r"-(c|shared|MM?D|MP|w|s|g(gdb)?[0-3]?|O\w?|pthread|pipe|pedantic|nostdinc|static-lib(gcc|stdc\+\+))"
    r"|-std=[\w+]+|-m(?!.*native)[\w=.+-]+|-W[\w=+-]{2,}"
    rf"|-f(no-)?({'|'.join(_FEATURES.split())})|-f({_SETTINGS})=\w+"
)
_FOR_LD = (
    r"-Wl,(--(no-)?as-needed|--no-undefined|--gc-sections|-O\d"
    rf"|-(rpath|soname)[,=](\$ORIGIN|(\$ORIGIN)?{PATH}))"
)
_IN_BOTH = {
    **dict.fromkeys((FILE, "-I", "-L", "-o", "-MF", "-MT"), PATH),
    "-l": r":?\w[\w.+-]*",
    "-x": r"c|c\+\+|cu",
}
_GCC_VALUES = _IN_BOTH | {
    **dict.fromkeys(("-isystem", "-iquote", "-idirafter", "-include", "-MQ"), PATH),
    **dict.fromkeys(("-D", "-U"), r"[A-Za-z_][^\0\n]*"),
}
_FOR_THE_HOST = rf"(?!-(c|MM?D)\b)({_GCC_FLAG}|-[DU]\w[\w=.]*)"
_NVCC_VALUES = _IN_BOTH | {
    **dict.fromkeys(("--system-include", "--pre-include", "--compiler-bindir"), PATH),
    **dict.fromkeys(("-gencode", "-code"), r"\w[\w=,]*|arch=\w+,code=\[[\w,]+\]"),
    "--gpu-architecture": r"(?!native)\w[\w-]*",
    "--compiler-options": rf"('?){_FOR_THE_HOST}([, ]{_FOR_THE_HOST})*\1",
    "--ptxas-options": ptxas.HARMLESS_OPTIONS.partition("=")[2],
    "--compress-mode": r"\w+",
    "-Xfatbin": r"--?compress(-all|-mode=\w+)",
}
_NVCC_FLAGS = ("-c", "-cubin", "-ptx", "-fatbin", "-shared", "-MD", "-MP")
# Files that a compiler takes for its own configuration, or loads without checking them.
_CONFIGURATION = r"specs|.*\.(spec|profile|gch|so)"


def is_recordable(option: Option, is_nvcc: bool) -> bool:
    if pattern := (_NVCC_VALUES if is_nvcc else _GCC_VALUES).get(option.flag):
        return bool(re.fullmatch(pattern, option.value))
    if not is_nvcc:
        return bool(re.fullmatch(f"{_GCC_FLAG}|{_FOR_LD}", option.flag))
    try:
        return option.flag in _NVCC_FLAGS or bool(nvcc_options.parse(option.words))
    except UsageError:
        return False


def may_be_generated(path: str) -> bool:
    """Return whether a recording may hold the file, or with a final slash the folder, at `path`."""
    is_plain = re.fullmatch(PATH, path) and os.path.normpath(path) == path.removesuffix("/")
    return bool(is_plain) and not any(re.fullmatch(_CONFIGURATION, x) for x in path.split("/"))
