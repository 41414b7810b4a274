"""CuPy as a client: what `RawModule` adds to a call, and what its kernels are like."""

import os
from collections.abc import Iterator

from kcache.clients.cupy import installation
from kcache.model.client import OwnCache, Profile
from kcache.model.reasons import Finding, Health
from kcache.model.request import Hints, Stamp
from kcache.support.errors import INSTALL_HINT, NoCompilerError
from kcache.tools.nvrtc import identity
from kcache.tools.nvrtc.tool import TOOL as NVRTC

_SUPPORTED = ("13.6.", "14.0.", "14.1.", "14.2.", "14.3.")
# A SHA-1, or in older releases an MD5, and beside it perhaps the source.
_CACHED_NAMES = r"([0-9a-f]{40}|[0-9a-f]{32}(_2)?)\.(cubin|ltoir|hsaco)(\.cu|\.cpp)?"
_INDEX_IS_32_BIT = r"(?:CArray<[\w:<> ]+, \d+, [01]|CIndexer<\d+), ([01])>"
_START = "".join(f"#include <cupy/{name}.cuh>\n" for name in ("complex", "carray", "atomics"))


def _opening(*headers: str) -> str:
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
    # The passes of a CUB reduction differ in more than this, unless the first loads directly too.
    sequels=(("cub::BlockLoad<", "-DFIRST_PASS=1", "-DSECOND_PASS=1", "_pass1", "_pass2"),),
    likely_openings=(
        (
            "cupy",
            _opening("cub/block/block_reduce.cuh", "cub/block/block_load.cuh"),
            ("-DCUB_DISABLE_BF16_SUPPORT",),
        ),
        (
            "cupyx.scipy.ndimage",
            _opening("cupy/cuda_workaround.h", "cupy/float16.cuh", "cupy/math_constants.h"),
            (),
        ),
    ),
)


def find(afresh: bool = False) -> Profile:
    """With `afresh`, as a new process would find it, whatever this one has loaded."""
    package, version = installation.cupy()
    compiler = NVRTC.identify(installation.nvrtc(package, version, afresh))
    return Profile(
        f"{__name__}:find",
        version,
        compiler,
        ("--ftz=true", "--device-as-default-execution-space"),
        ("--std=c++11" if version.startswith("13.") else "--std=c++17",),
        *installation.folders(package, version, compiler.name),
        _HINTS._replace(likely_openings=()) if version.startswith("13.") else _HINTS,
        (Stamp("package", package, version),) if version else (),
    )


class CupyClient:
    """See `Client`. Files, manifests and `load` get its profile too, so that programs hit them."""

    def __init__(self) -> None:
        # Once the drop-in is installed, answers must stay those of the NVRTC that CuPy has loaded.
        self.keeps_compiler = False
        self._profile: Profile | None = None
        self._stamp: tuple[int, ...] = ()

    def profile(self, tool: str) -> Profile:
        if tool != identity.NAME:
            raise NoCompilerError(f"kcache does not know how CuPy would use {tool}")
        return self._profile or self._adopt(find())

    def _adopt(self, profile: Profile) -> Profile:
        self._stamp, self._profile = identity.stamp(profile.compiler.path), profile
        return profile

    def notice_upgrade(self) -> bool:
        if (
            self.keeps_compiler
            or identity.stamp(self.profile(identity.NAME).compiler.path) == self._stamp
        ):
            return False
        self._adopt(find(afresh=True))
        return True

    def own_cache(self) -> OwnCache:
        return OwnCache(installation.cache_folder(), _CACHED_NAMES)

    def findings(self) -> Iterator[Finding]:
        profile = self.profile(identity.NAME)
        if runtime := installation.with_runtime_headers(profile.folders):
            yield Finding("headers", Health.OK, runtime)
        else:
            detail = "the CUDA runtime's headers are missing"
            yield Finding("headers", Health.FAULT, detail, INSTALL_HINT)
        yield Finding("CuPy", *_verdict(profile))


def _verdict(profile: Profile) -> tuple[Health, str, str | None]:
    if not (version := profile.version):
        return Health.NOTE, "not installed", INSTALL_HINT
    remedy = f"put {os.path.dirname(profile.compiler.path)} on LD_LIBRARY_PATH, or upgrade CuPy"
    if not (library := installation.nvrtc_that_cupy_loads()):
        return Health.FAULT, f"{version} can't load NVRTC", remedy
    if NVRTC.identify(library).identity != profile.compiler.identity:
        return Health.FAULT, f"{version} loads another NVRTC: {library}", remedy
    if not version.startswith(_SUPPORTED):
        return Health.NOTE, f"{version} is not among 13.6 to 14.3", INSTALL_HINT
    return Health.OK, version, None
