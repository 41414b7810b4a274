"""The environment variables that compilers read. Each is in one of three classes.

followed    passed on to the compiler, and its value is part of the compiler's identity
harmless    known not to change the result
any other   the compiler runs without it, and the entry records that it was looked for. A caller
            that has it set can't use that entry, and goes to the real compiler.

native/getenv_tracer logs the reads, so a variable that only a new compiler reads is found too.
"""

import os
import re
import shlex
from collections.abc import Container, Mapping, Sequence

from kcache import tools
from kcache.model.entry import Entry
from kcache.model.request import Compiler
from kcache.util import caller
from kcache.util.errors import Cause, Uncacheable

LOG = "KCACHE_GETENV_LOG"  # names the file to which the tracer writes

_HARMLESS = (
    # Where programs and scratch files are. kcache's identities cover the programs.
    r"PATH|LD_LIBRARY_PATH|HOME|PWD|TMP|TMPDIR|TEMP|TEMPDIR"
    # How output would look on a terminal, which is never where it goes.
    r"|TERM|NOCOLOR|COLORTERM|COLUMNS|GCC_COLORS|GCC_URLS|TERM_URLS"
    # Speed, memory, threads and other caches.
    r"|CUDA_CACHE_\w+|CCACHE_\w+|MAKEFLAGS|MALLOC_CONF|OPENSSL_ia32cap|NVRTC_DISABLE_PCH"
    r"|NVRTC_PCH_HEAP_SIZE|NVRTC_INTERNAL_GLOBAL_LOCK|\w+_DISABLE_CONCURRENT_\w+"
    # LLVM reads these only to keep code from being optimised away, or for Darwin's assembler.
    r"|bar|LLVM_IGNORED_ENV_VAR|AS_SECURE_LOG_FILE"
)
# The variables that NVRTC and nvJitLink 12.0 to 13.5, and nvcc 12.9 and 13.0, were seen to read.
# They are assumed where it is not known what a compiler has read.
_BY_THE_CODE_GENERATORS = (
    *("NV_NVVM_VERSION", "NVVM_IR_VER_CHK", "LLVM_OVERRIDE_PRODUCER", "DUMP_KNOBS_TO_FILE"),
    *("CAN_FINALIZE_DEBUG", "FINALIZER_USE_LEGACY_ELF_BUILDER", "FINALIZER_CUBIE"),
)
_BY_THE_FRONT_END = (*_BY_THE_CODE_GENERATORS, "EDG_BASE", "EDG_MODULES_PATH")
USUALLY_READ = {
    "nvrtc": (*_BY_THE_FRONT_END, "NVRTCWIZ", "NVRTC_APPEND_FLAGS"),
    "nvjitlink": (*_BY_THE_CODE_GENERATORS, "LIBNVVM_NVVM_VERSION", "NVJITLINK_TRACE_MESSAGES"),
    "nvcc": (
        *(*_BY_THE_FRONT_END, "USR_INCLUDE", "NVVMCCWIZ", "NVVM_FLAGS", "NVLINK_FLAGS"),
        *("DEPENDENCIES_OUTPUT", "SUNPRO_DEPENDENCIES", "GCC_COMPARE_DEBUG", "GCC_ROOT"),
    ),
}


def assignments(names: Sequence[str], environments: Sequence[Mapping[str, str]]) -> str:
    """Return the named variables that are set in the last environment, as shell assignments.

    `environments` are the caller's, oldest first. Raise Uncacheable if a named variable differs
    among them, since a library reads some variables as it is loaded and others at each call.
    """
    *earlier, present = environments
    for name in names if earlier else ():
        if any(each.get(name) != present.get(name) for each in earlier):
            raise Uncacheable(Cause.VARIABLE, f"{name} has changed since the compiler was loaded")
    return shlex.join(f"{name}={present[name]}" for name in names if name in present)


def as_mapping(values: str) -> dict[str, str]:
    """Parse the assignments that `assignments` returns."""
    return dict(word.split("=", 1) for word in shlex.split(values))


def with_values(compiler: Compiler, values: str) -> Compiler:
    """Return the compiler with the assignments `values` as its variables and in its identity."""
    if not values:
        return compiler
    name, _, build = compiler.identity.partition(" (")
    identity = f"{name} with {values} ({build}" if build else f"{name} with {values}"
    return compiler._replace(identity=identity, variables=values)


def check(entry: Entry) -> None:
    """Raise Uncacheable if the caller sets a variable that the entry's compiler found unset.

    Followed variables are exempt, since the key covers them.
    """
    for environment in caller.environments():
        for name in entry.unset_variables:
            if name in environment and name not in tools.named(entry.tool).followed_variables:
                compiler = entry.compiler.split()[0]
                problem = f"{compiler} reads {name}, which kcache can't follow; unset it"
                raise Uncacheable(Cause.VARIABLE, problem)


def logged(path: str, readers: Container[int] | None = None) -> tuple[str, ...]:
    """Return the variables that a getenv_tracer log shows as read but unset, bar harmless ones.

    If `readers` is given, count only the reads made by code at those addresses.
    """
    with open(path, "rb") as log:
        *whole, cut_short = log.read().split(b"\n")
    lines = (os.fsdecode(line).partition(" ") for line in whole)
    names = {name for address, _, name in lines if readers is None or int(address, 16) in readers}
    if cut_short:  # by a full disk or a limit on file sizes, so assume all that a compiler may read
        names.update(*USUALLY_READ.values())
    return tuple(sorted(name for name in names if not is_harmless(name)))


def is_harmless(name: str) -> bool:
    return bool(re.fullmatch(_HARMLESS, name))
