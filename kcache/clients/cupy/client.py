"""CuPy's profiles: for each tool, the compiler, what `RawModule` adds to a call, and hints."""

import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from kcache import tools
from kcache.clients.cupy import installation
from kcache.model.client import Client, OwnCache, Profile
from kcache.model.request import DEFAULT_CLIENT, Compiler, Hints, SourceVersion
from kcache.tools import library_identity, variables
from kcache.util.cached import cached
from kcache.util.errors import CompilerReplacedError, NoCompilerError

if TYPE_CHECKING:
    from kcache.model.findings import Finding

NVRTC, NVCC, LINKER = "nvrtc", "nvcc", "nvjitlink"

# The files in CuPy's own cache: binaries, and perhaps their sources. Each is named by a SHA-1, or
# in older releases an MD5.
_CACHED_NAMES = r"([0-9a-f]{40}|[0-9a-f]{32}(_2)?)\.(cubin|ltoir|hsaco)(\.cu|\.cpp)?"
_LINK = 'data cubin "cupy.ptx"\nfile library "libcudadevrt.a"\n'
_INDEX_IS_32_BIT = r"(?:CArray<[\w:<> ]+, \d+, [01]|CIndexer<\d+), ([01])>"
_START = "".join(f"#include <cupy/{name}.cuh>\n" for name in ("complex", "carray", "atomics"))


def _seed_source(*headers: str) -> str:
    return _START + "".join(f"#include <{name}>\n" for name in ("cupy/math_constants.h", *headers))


_HINTS = Hints(
    toolkit_headers=r"cupy/|cub/|thrust/|cuda[/_]|cooperative_groups",
    declared_types=(
        ("cupy/complex.cuh", "thrust"),
        ("cupy/complex.cuh", "complex"),
        ("cupy/float16.cuh", "float16"),
    ),
    late_macros=("FIRST_PASS", "SECOND_PASS"),  # a CUB reduction is built with each in turn
    slow_headers="cupy/cuda_workaround",
    family_header="cupy/carray.cuh",  # there is a kernel for each operation, type and rank
    generated_start=_START,
    variant_suffix=r"__.*|_\dd_.*|_i64|_(float|complex)\d+",
    # An array is a CArray<TYPE, RANK, IS_CONTIGUOUS, HAS_32_BIT_INDEX>.
    traits=(
        (_INDEX_IS_32_BIT, "0", "an array over 2 GiB"),
        (r"typedef (long long|ptrdiff_t|int) IndexT;", "long long", "an array over 2 GiB"),
        (_INDEX_IS_32_BIT, "1", "an array under 2 GiB"),
        (r"CArray<([\w:<> ]+), \d+, [01], [01]>", "", "another type"),
        (r"typedef ([\w:<> ]+) (?:[A-Z]|\w+_type|type_\w+|_type_reduce);", "", "another type"),
        (r"CArray<[\w:<> ]+, (\d+), [01], [01]>", "", "another rank"),
        (r"CArray<[\w:<> ]+, \d+, ([01]), [01]>", "", "another layout"),
    ),
    pch_seeds=(
        (
            "cupy",
            _seed_source("cub/block/block_reduce.cuh", "cub/block/block_load.cuh"),
            ("-DCUB_DISABLE_BF16_SUPPORT",),
        ),
        (
            "cupyx.scipy.ndimage",
            _seed_source("cupy/cuda_workaround.h", "cupy/float16.cuh", "cupy/math_constants.h"),
            (),
        ),
    ),
)


def _for_nvrtc(afresh: bool) -> Profile:
    """Return CuPy's NVRTC profile. With `afresh`, ignore the NVRTC that this process loaded."""
    package, version = installation.cupy()
    identify = tools.named(NVRTC).identify
    compiler = _or_absent(NVRTC, lambda: identify(installation.nvrtc(package, version, afresh)))
    return Profile(
        version,
        compiler,
        ("--ftz=true", "--device-as-default-execution-space"),
        ("--std=c++11" if version.startswith("13.") else "--std=c++17",),
        hints=_HINTS._replace(pch_seeds=()) if version.startswith("13.") else _HINTS,
        versions=(SourceVersion("package", package, version),) if version else (),
        link=(LINKER, _LINK),
        **installation.folders(package, version, compiler.name)._asdict(),
    )


def _or_absent(tool: str, find: Callable[[], Compiler]) -> Compiler:
    """Return `find()`, or a placeholder that can't compile if the compiler is not installed.

    This process's values of the environment variables that kcache tracks for `tool` are added to
    the compiler's identity.
    """
    try:
        compiler = find()
    except CompilerReplacedError:
        raise
    except NoCompilerError as error:
        compiler = Compiler.absent(tool, str(error))
    followed = tools.named(tool).followed_variables
    return variables.with_values(compiler, variables.assignments(followed, [os.environ]))


class CupyClient(Client):
    """CuPy's use of NVRTC, nvcc and the linker. Files and `kcache.load` compile the same way."""

    name = DEFAULT_CLIENT

    def __init__(self) -> None:
        super().__init__()
        self._signatures: dict[str, tuple[int, ...]] = {}  # of the compilers' files, by path

    def serves(self, library: str) -> bool:
        return not library

    @cached
    def version(self) -> str:
        return installation.cupy()[1]

    def profile(self, tool: str, library: str = "", /) -> Profile:
        if tool == NVCC:  # never reused, since nvcc's variables may change between calls
            self.profiles[tool, ""] = self._for_nvcc(self.profile(NVRTC))
        elif (tool, "") not in self.profiles:
            self._adopt(_for_nvrtc(afresh=False) if tool == NVRTC else self._for_linker(tool))
        return self.profiles[tool, ""]

    def _adopt(self, profile: Profile) -> None:
        """Remember the profile, and the state of its compiler's file for `notice_upgrade`."""
        self.profiles[profile.compiler.tool, ""] = profile
        self._signatures[profile.compiler.path] = library_identity.signature(profile.compiler.path)

    @cached
    def _nvcc_command(self) -> list[str]:
        from kcache.clients.cupy import toolkit

        nvrtc = self.profile(NVRTC)
        return list(filter(None, toolkit.nvcc_command(nvrtc.version, nvrtc.compiler)))

    def _for_nvcc(self, nvrtc: Profile) -> Profile:
        from kcache.tools.nvcc import toolchain

        path = toolchain.compiler_path(self._nvcc_command, os.environ)
        try:
            compiler, root = toolchain.identify(path), toolchain.of(path).root
        except NoCompilerError as error:
            compiler, root = toolchain.absent(path, str(error)), ""
        hints = Hints(generated_start=_START, variant_suffix=_HINTS.variant_suffix)
        options = ("--ftz=true",)
        return nvrtc._replace(compiler=compiler, options=options, hints=hints, link=(), root=root)

    def _for_linker(self, tool: str) -> Profile:
        from kcache.clients.cupy import toolkit

        if tool != LINKER:
            raise NoCompilerError(f"kcache does not know how CuPy would use {tool}")
        version, nvrtc, *_ = self.profile(NVRTC)
        folders = toolkit.device_runtime_folders(version, nvrtc)
        linker = _or_absent(LINKER, lambda: toolkit.linker(nvrtc))
        return Profile(version, linker, before=folders)

    def notice_upgrade(self) -> None:
        known = list(self._signatures.items())
        is_same = all(library_identity.signature(path) == signature for path, signature in known)
        if not (self.keeps_compiler or is_same):
            self.profiles, self._signatures = {}, {}
            self._adopt(_for_nvrtc(afresh=True))

    def own_cache(self) -> OwnCache:
        return OwnCache(installation.cache_folder(), _CACHED_NAMES)

    def findings(self) -> Iterator["Finding"]:
        from kcache.clients.cupy import findings

        def identify(library: str) -> Compiler:
            return _or_absent(NVRTC, lambda: tools.named(NVRTC).identify(library))

        return findings.of(self.profile(NVRTC), self.profile(LINKER), identify)
