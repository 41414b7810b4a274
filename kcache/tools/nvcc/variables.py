"""Check the values of the variables that nvcc is given, and find the relative paths in them."""

import re
import shlex
from functools import lru_cache

from kcache.tools import ptxas
from kcache.tools.nvcc import options, toolchain
from kcache.tools.option_syntax import values_of
from kcache.util.errors import Cause, Uncacheable, UsageError

_PATH = r"""[^\s"'$`\\]+"""
_FOR_PTXAS = rf"{ptxas.HARMLESS_OPTION}|-g|--device-debug|-lineinfo|--generate-line-info"
_FOLDER = rf'"?-(?:I|isystem"?\s*"?)(?P<folder>{_PATH})"?'
# The words accepted in each variable that nvcc pastes into its commands. Any other word may name a
# file that kcache would not track.
_WORDS = {
    "PTXAS_FLAGS": _FOR_PTXAS,
    "OCG_FLAGS": _FOR_PTXAS,
    "CUDAFE_FLAGS": r"--diag_(suppress|warning|error|remark)[= ][\w,]+|--display_error_number|-w",
    "INCLUDES": _FOLDER,
    "SYSTEM_INCLUDES": _FOLDER,
    "LIBRARIES": rf'"?-L/{_PATH}"?',
}
_SEARCHED_FOR_HEADERS = ("CPATH", "CPLUS_INCLUDE_PATH")
_SEARCHED_FOR_OTHER_FILES = ("COMPILER_PATH", "GCC_EXEC_PREFIX", "LIBRARY_PATH")


@lru_cache(16)
def relative_paths(compiler_path: str) -> tuple[str, ...]:
    """Return the relative include folders and pre-includes in nvcc's command and variables.

    "" stands for the working directory. Raise Uncacheable for a flag or a value whose effect kcache
    can't follow.
    """
    found = toolchain.of(compiler_path)
    try:
        parsed = options.parse(shlex.split(found.flags))
    except (UsageError, ValueError) as error:
        problem = f"in NVCC, NVCC_PREPEND_FLAGS or NVCC_APPEND_FLAGS: {error}"
        raise Uncacheable(Cause.VARIABLE, problem) from None
    paths = [*parsed.folders, *values_of(parsed.options, "--pre-include")]
    for name, value in found.variables.items():
        is_followed = True
        if name in _WORDS:
            is_followed = bool(re.fullmatch(rf"\s*(({_WORDS[name]})(\s+|$))*", value))
            paths += re.findall(_FOLDER, value) if "INCLUDES" in name else ()
        elif name in _SEARCHED_FOR_HEADERS:
            paths += value.split(":")  # where an empty part is the working directory
        elif name in _SEARCHED_FOR_OTHER_FILES:
            is_followed = all(part[:1] in ("", "/") for part in value.split(":"))
        if not is_followed:
            problem = f"kcache can't tell what nvcc would read or write for {name}={value}"
            raise Uncacheable(Cause.VARIABLE, problem)
    return tuple(path for path in paths if not path.startswith("/"))
