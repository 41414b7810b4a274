"""What `doctor` says of CuPy's installation."""

import os
from collections.abc import Callable, Iterator

from kcache.clients.cupy import installation
from kcache.model.client import Profile
from kcache.model.findings import Finding, Health
from kcache.model.request import Compiler
from kcache.util.errors import INSTALL_HINT

_SUPPORTED = ("13.6.", "14.0.", "14.1.", "14.2.", "14.3.")
_FALLBACK_NOTE = (
    "if the drop-in does not recognise it, `kcache run` serves it through the C library"
)


def of(profile: Profile, linker: Profile, identify: Callable[[str], Compiler]) -> Iterator[Finding]:
    """Check the profiles of NVRTC and the linker. `identify` takes the path of an NVRTC."""
    if runtime := installation.with_runtime_headers(profile.folders):
        yield Finding("headers", Health.OK, runtime)
    else:
        detail = "the CUDA runtime's headers are missing"
        yield Finding("headers", Health.FAULT, detail, INSTALL_HINT)
    yield Finding("CuPy", *_verdict(profile, identify))
    if not linker.folders:
        detail = "libcudadevrt.a is missing, so -dc kernels for NVRTC can't be linked"
        yield Finding("linking", Health.NOTE, detail, INSTALL_HINT)


def _verdict(
    profile: Profile, identify: Callable[[str], Compiler]
) -> tuple[Health, str, str | None]:
    """Return what `doctor` says of CuPy: its health, a description, and advice or None."""
    if not (version := profile.version):
        return Health.NOTE, "not installed", INSTALL_HINT
    if profile.compiler.missing:
        return Health.OK, version, None
    remedy = f"put {os.path.dirname(profile.compiler.path)} on LD_LIBRARY_PATH, or upgrade CuPy"
    if not (library := installation.nvrtc_that_cupy_loads()):
        return Health.FAULT, f"{version} can't load NVRTC", remedy
    if identify(library).identity != profile.compiler.identity:
        return Health.FAULT, f"{version} loads another NVRTC: {library}", remedy
    if not version.startswith(_SUPPORTED):
        return Health.NOTE, f"{version} is not among 13.6 to 14.3", _FALLBACK_NOTE
    return Health.OK, version, None
