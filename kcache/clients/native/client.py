"""Find the compiler libraries that programs load themselves, and name them for recordings."""

import os
import re
import sys
from collections.abc import Iterable, Iterator

from kcache import tools
from kcache.model.client import Client, Profile
from kcache.model.request import COMMAND, TRITON, Compiler
from kcache.tools import library_identity, variables
from kcache.util import caller, libraries, packages
from kcache.util.errors import NoCompilerError

_SONAME = r"lib(nvrtc|nvJitLink)[\w.-]*?\.so\.\d+"


class NativeClient(Client):
    """Any program that calls NVRTC or nvJitLink by itself, with whichever library it loads."""

    name = "native"

    def serves(self, library: str) -> bool:
        return bool(library) and library.partition(" ")[0] not in (TRITON, COMMAND)

    def profile(self, tool: str, library: str = "", /) -> Profile:
        if (tool, library) not in self.profiles:
            path = next(filter(os.path.isfile, _candidate_paths(library)), "")
            self.profiles[tool, library] = _profile(tool, library, path)
        return self.profiles[tool, library]


def profile_of_loaded(tool: str, path: str, builtins: Iterable[str]) -> Profile:
    """Return the profile (compiler identity and toolkit) of the library at `path`.

    `builtins` are the libnvrtc-builtins files that the program has loaded. Unless the one of this
    NVRTC's release is in NVRTC's own folder, the profile names it, so that workers load it too.
    """
    profile = _profile(tool, _recorded_name(path), path)
    release = r"\.".join(map(str, library_identity.release(profile.compiler.identity)))
    companion = next((each for each in builtins if re.search(rf"\.so\.{release}(\.|$)", each)), "")
    if tool != "nvrtc" or os.path.dirname(companion) == os.path.dirname(profile.compiler.path):
        return profile
    return profile._replace(compiler=profile.compiler._replace(builtins=companion))


def _recorded_name(path: str) -> str:
    """Return the name under which a recording refers to the library at `path`.

    That is like `package:nvidia/cu13/lib/libnvrtc.so.13` for a file in an installed Python package,
    and otherwise like `libnvrtc.so.13`.
    """
    from kcache.inputs.recording import portable  # only now, so that CuPy's hits do without it

    folder, file = os.path.split(path)
    if packages.is_installed(folder) and (name := portable.in_a_package(path)):
        return name
    return soname[0] if (soname := re.match(_SONAME, file)) else file


def _profile(tool: str, name: str, path: str) -> Profile:
    try:
        if not path:
            remedy = "install it, or add its folder to LD_LIBRARY_PATH"
            raise NoCompilerError(f"{name} is not installed; {remedy}")
        compiler = tools.named(tool).identify(os.path.realpath(path))
    except NoCompilerError as error:
        return Profile("", Compiler.absent(tool, str(error)), library=name)
    values = variables.assignments(tools.named(tool).followed_variables, caller.environments())
    compiler = variables.with_values(compiler, values)
    return Profile("", compiler, library=name, root=libraries.cuda_root(path))


def _candidate_paths(name: str) -> Iterator[str]:
    """Yield the paths at which the library that a recording names may be installed.

    Only installed packages and the usual library folders count. A recording is untrusted data, so
    it must not be able to have a library loaded from an arbitrary path.
    """
    from kcache.inputs.recording import portable

    if not (soname := re.match(_SONAME, os.path.basename(name))):
        return
    if "/" in name:
        path = portable.decode(name, "/") or ""
        if name.startswith("package:") and packages.is_installed(os.path.dirname(path)):
            yield path
        return
    yield libraries.find_installed(soname[0])
    roots = (os.getenv("CUDA_PATH"), os.getenv("CUDA_HOME"), sys.prefix, "/usr/local/cuda")
    yield from (f"{root}/{lib}/{soname[0]}" for root in roots if root for lib in ("lib64", "lib"))
    yield from packages.files(f"nvidia/*/lib/{soname[0]}")
