"""Find and identify an nvcc, with its host compiler and its variables, without running it.

For nvcc, `Compiler.path` is a shell command that holds all of these: `CPATH=/opt/include nvcc -G`.
"""

import glob
import os
import re
import shlex
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from kcache.model.request import Compiler, digest_of
from kcache.tools import elf, library_identity
from kcache.util import text
from kcache.util.errors import NoCompilerError, UsageError

NAME = "nvcc"
INSTALL_HINT = (
    "install the CUDA Toolkit, or pip install 'cuda-toolkit[nvcc,cccl,cudart,nvvm,crt]==13.*',"
    " or conda-forge's cuda-nvcc; or name one in NVCC"
)

_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_OTHER_INPUTS = (
    *("CPATH", "CPLUS_INCLUDE_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH"),  # gcc's
    *("INCLUDES", "SYSTEM_INCLUDES", "LIBRARIES", "CUDAFE_FLAGS", "PTXAS_FLAGS"),  # nvcc.profile's
)
# These are in an identity only when they are set.
_LATER_INPUTS = ("OCG_FLAGS", "NV_NVVM_VERSION", "NVVM_IR_VER_CHK")
INPUT_VARIABLES = (*_FLAG_VARIABLES, *_OTHER_INPUTS, *_LATER_INPUTS)  # these affect the output
FINDING_VARIABLES = ("NVCC_CCBIN", "PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH")
_CUDA_PROGRAMS = ("cudafe++", "cicc", "ptxas", "fatbinary", "nvlink")
# The programs that affect device code, apart from the host compiler's driver.
DEVICE_PROGRAMS = ("nvcc", "cc1plus", *_CUDA_PROGRAMS)

_CACHES = ("ccache", "sccache")
_HOST_OPTION = r"(?:^|\s)(?:-ccbin|--compiler-bindir)[=\s]+(\S+)"
_EXEC_WRAPPER = r'(?m)^exec +"?(/[^\s"$]+)"? +"\$@"$'  # a script that execs another program
# A script that uses variables or other files.
_USES_OUTSIDE_INPUT = r"\$(?![@*])|`|(?m:^\s*(\.|source)\s)"


class Toolchain(NamedTuple):
    """The nvcc command, its environment, and the files that it consists of."""

    command: tuple[str, ...]
    variables: Mapping[str, str]
    root: str  # CUDA's installation folder
    host: str  # the host compiler's path
    files: tuple[str, ...]  # those that the identity covers, with links resolved
    flags: str  # the options that the command and variables add to each call, except -ccbin
    obscure_script: str  # a wrapper script whose effect kcache can't tell, if there is one


def compiler_path(command: Sequence[str], environment: Mapping[str, str]) -> str:
    """Return the `Compiler.path` for an nvcc command: the variables that matter, then the command.

    A leading ccache or sccache is left out.
    """
    names = (*INPUT_VARIABLES, *FINDING_VARIABLES)
    variables = [f"{name}={environment[name]}" for name in names if environment.get(name)]
    is_wrapped = len(command) > 1 and os.path.basename(command[0]) in _CACHES
    return shlex.join([*variables, *(command[1:] if is_wrapped else command)])


def with_host(path: str, host: str) -> str:
    return f"{path} -ccbin {shlex.quote(host)}"


@lru_cache(16)
def of(path: str) -> Toolchain:
    """Resolve a `Compiler.path`. Raise NoCompilerError if nvcc or its host compiler is missing."""
    words, variables = _parts(path)
    search = [folder for folder in variables.get("PATH", "").split(":") if folder[:1] == "/"]
    if not (words and (nvcc := _program(words[0], search))):
        named = f" at {words[0]}" if words else ""
        raise NoCompilerError(f"nvcc is not installed{named}; {INSTALL_HINT}")
    real = real_program(nvcc)
    folder = os.path.dirname(real)
    root = os.path.dirname(folder)
    search = [f"{root}/nvvm/bin", folder, *search]
    named_hosts = re.findall(_HOST_OPTION, _added_words(path))
    host = _host([variables.get("NVCC_CCBIN", "gcc"), *named_hosts][-1], search)
    others = filter(None, (_program(name, search) for name in _CUDA_PROGRAMS))
    host_files = (real_program(host), *_preprocessors(host))
    files = (nvcc, real, *map(real_program, others), *_data_files(root, variables), *host_files)
    unique = tuple(dict.fromkeys(map(os.path.realpath, files)))
    obscure = [real] if _script(real) else []
    obscure += (each for each in (nvcc, host) if re.search(_USES_OUTSIDE_INPUT, _script(each)))
    script = next(iter(obscure), "")
    return Toolchain((nvcc, *words[1:]), variables, root, host, unique, _flags(path), script)


def _parts(path: str) -> tuple[list[str], dict[str, str]]:
    """Split a `Compiler.path` into the command's words and the variables set before it."""
    words, variables = shlex.split(path), {}
    while words and (variable := re.fullmatch(r"(?s)([A-Z_]+)=(.*)", words[0])):
        variables[variable[1]] = variable[2]
        del words[0]
    return words, variables


def _added_words(path: str) -> str:
    """Return NVCC_PREPEND_FLAGS, the command's own arguments and NVCC_APPEND_FLAGS, joined."""
    words, variables = _parts(path)
    before, after = (variables.get(name, "") for name in _FLAG_VARIABLES)
    return " ".join([before, *words[1:], after])


def _flags(path: str) -> str:
    return " ".join(re.sub(_HOST_OPTION, "", _added_words(path)).split())


def _script(program: str) -> str:
    """Return the start of a script's text, or "" if the program is a binary or unreadable."""
    with suppress(OSError):
        start = text.read_regular(program, 1 << 16, start_only=True)[0]
        if start.startswith(b"#!"):
            return text.decode(start)
    return ""


def _program(name: str, search: Sequence[str]) -> str:
    paths = [os.path.abspath(name)] if "/" in name else [f"{folder}/{name}" for folder in search]
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), "")


def real_program(program: str) -> str:
    """Return the real program behind a symbolic link or a script that execs it."""
    found = re.search(_EXEC_WRAPPER, _script(program))
    return os.path.realpath(found[1] if found and os.path.exists(found[1]) else program)


def _host(name: str, search: Sequence[str]) -> str:
    if host := _program(f"{name}/gcc" if os.path.isdir(name) else name, search):
        return host
    raise NoCompilerError(
        f"nvcc's host compiler {name} is not installed; install g++, or name one in NVCC_CCBIN"
    )


def _data_files(root: str, variables: Mapping[str, str]) -> Iterator[str]:
    """Yield the files other than programs that affect nvcc's output."""
    for pattern in ("bin/nvcc.profile", "nvvm/libdevice/*.bc", "lib*/libcudadevrt.a"):
        yield from sorted(glob.glob(f"{glob.escape(root)}/{pattern}"))
    yield from sorted(glob.glob(f"{glob.escape(root)}/targets/*/lib/libcudadevrt.a"))
    # nvlink also searches LIBRARY_PATH. Many container images set that variable, so only the
    # library found there is an input, and not the variable's value.
    for folder in filter(None, variables.get("LIBRARY_PATH", "").split(":")):
        yield from filter(os.path.isfile, [f"{folder}/libcudadevrt.a"])


def overridden_variables(root: str) -> set[str]:
    """Return the variables that nvcc.profile overwrites, so that the caller's values are moot."""
    with suppress(UsageError):
        return set(re.findall(r"(?m)^(\w+)\s*=(?!\+)", text.read(f"{root}/bin/nvcc.profile")))
    return set()


def _preprocessors(host: str) -> list[str]:
    """Return each cc1plus that the host compiler may run, or [] if none is found.

    They are looked for under its prefix, or else /usr. A version in its name narrows the list.
    """
    real = real_program(host)
    version = "".join(re.findall(r"-(\d[\d.]*)$", real))
    for prefix in (os.path.dirname(os.path.dirname(real)), "/usr"):
        if found := glob.glob(f"{glob.escape(prefix)}/lib*/gcc/*/{version}*/cc1plus"):
            return sorted(found)
    return []


def signature(path: str) -> tuple[object, ...]:
    """Return a value that changes when a file of the toolchain is replaced; () if one is gone."""
    with suppress(OSError, NoCompilerError):
        return tuple((s.st_ino, s.st_size, s.st_ctime_ns) for s in map(os.stat, of(path).files))
    return ()


def identify(path: str) -> Compiler:
    if not signature(path):
        of.cache_clear()
    try:
        return Compiler(NAME, path, _identity(path, signature(path)))
    except (OSError, ValueError, LookupError, struct.error) as error:
        raise NoCompilerError(f"can't read nvcc's files: {error}; reinstall it") from None


@lru_cache(16)
def _identity(path: str, _signature: object) -> str:
    found = of(path)
    given = {"arguments": " ".join(found.command[1:])}
    given |= {name: found.variables.get(name, "") for name in INPUT_VARIABLES}
    given = {name: value for name, value in given.items() if value or name not in _LATER_INPUTS}
    # Leave -ccbin out: the host compiler is identified by its files, wherever they are.
    facts = [(name, re.sub(_HOST_OPTION, "", value).strip()) for name, value in given.items()]
    facts += [("file", library_identity.fingerprint(file)) for file in found.files]
    versions = [os.path.basename(os.path.dirname(f)) for f in found.files if f.endswith("/cc1plus")]
    host = f"gcc {versions[0]}" if len(versions) == 1 else os.path.basename(found.host)
    others = "".join(f", {name}" for name in (*_OTHER_INPUTS, *_LATER_INPUTS) if given.get(name))
    build = digest_of(facts)[:40]
    return f"nvcc {_version(found)} with {host}{others}{_with_flags(path)} (build {build})"


def _with_flags(path: str) -> str:
    return f" and `{flags}`" if (flags := _flags(path)) else ""


def absent(path: str, remedy: str) -> Compiler:
    """Return a placeholder for an nvcc that is not installed; `remedy` says how to install it.

    Entries from any nvcc match it. If `path` adds flags, only those built with the same flags do.
    """
    return Compiler.absent(NAME, remedy)._replace(identity=_with_flags(path))


def _version(found: Toolchain) -> str:
    not_elf = (ValueError, LookupError, struct.error, OverflowError)
    with suppress(*not_elf), elf.mapped(real_program(found.command[0])) as file:
        if version := file.search(".rodata", elf.CUDA_VERSION):
            return version
    return "of unknown version"
