"""The compilers that programs load by themselves: their names in recordings, and their profiles."""

import os
import re
import sys
from collections.abc import Iterable, Iterator

from kcache.inputs.recording import portable
from kcache.model.client import Profile
from kcache.model.request import Compiler
from kcache.tools import library_identity, variables
from kcache.tools import tool as tools
from kcache.util import caller, libraries, packages
from kcache.util.errors import NoCompilerError

_SONAME = r"lib(nvrtc|nvJitLink)[\w.-]*?\.so\.\d+"


def name_of(path: str) -> str:
    """`package:nvidia/cu13/lib/libnvrtc.so.13` if a package has it, and else `libnvrtc.so.13`."""
    folder, file = os.path.split(path)
    if packages.is_installed(folder) and (name := portable.in_a_package(path)):
        return name
    return soname[0] if (soname := re.match(_SONAME, file)) else file


def profile(tool: str, name: str, path: str = "") -> Profile:
    """For the library at `path`, or else the one here that has this name."""
    try:
        path = path or next(filter(os.path.isfile, _places(name)), "")
        if not path:
            raise NoCompilerError(
                f"{name} is not installed; install it, or add its folder to LD_LIBRARY_PATH"
            )
        compiler = tools.named(tool).identify(os.path.realpath(path))
    except NoCompilerError as error:
        return Profile("", Compiler.absent(tool, str(error)), library=name)
    values = variables.values_of(tools.named(tool).followed_variables, caller.environments())
    compiler = variables.with_values(compiler, values)
    return Profile("", compiler, library=name, root=libraries.cuda_root(path))


def with_builtins(nvrtc: Compiler, loaded: Iterable[str]) -> Compiler:
    """Return NVRTC with the companion library that its program has loaded from another folder."""
    release = r"\.".join(map(str, library_identity.release(nvrtc.identity)))
    path = next((each for each in loaded if re.search(rf"\.so\.{release}(\.|$)", each)), "")
    is_beside = os.path.dirname(path) == os.path.dirname(nvrtc.path)
    return nvrtc if is_beside else nvrtc._replace(builtins=path)


def _places(name: str) -> Iterator[str]:
    """A recording is only data, so it can't have a library loaded from a place of its choosing."""
    if not (soname := re.match(_SONAME, os.path.basename(name))):
        return
    if "/" in name:
        path = portable.decode(name, "/") or ""
        if name.startswith("package:") and packages.is_installed(os.path.dirname(path)):
            yield path
        return
    yield libraries.find_installed(soname[0])
    roots = (
        os.environ.get("CUDA_PATH"),
        os.environ.get("CUDA_HOME"),
        sys.prefix,
        "/usr/local/cuda",
    )
    yield from (f"{root}/{lib}/{soname[0]}" for root in roots if root for lib in ("lib64", "lib"))
    yield from packages.files(f"nvidia/*/lib/{soname[0]}")
