"""Advice for the compile errors whose cause is not in the kernel."""

import re

from kcache.tools.nvrtc.traced import CompileResult
from kcache.util import text
from kcache.util.errors import UsageError

_NOT_FOUND = re.compile(r'(?:cannot|could not) open source file "([^"]+)"')
_HOST_HEADER = re.compile(
    r"c?(std(io|lib|int|def|arg|bool)|math|string|assert|limits|float|time|inttypes|complex)(\.h)?"
    r"|iostream|vector|algorithm|type_traits|utility|memory|array|tuple|numeric|functional"
    r"|(sys/\w+|unistd)\.h"
)
# A pattern for the start of a header's name, then the packages that have the header: the wheel for
# CUDA 12, the wheel for CUDA 13, and conda-forge's.
_PACKAGES = (
    ("curand", "nvidia-curand-cu12", "nvidia-curand", "libcurand-dev"),
    ("cublas(_|Lt|Xt|\\.)", "nvidia-cublas-cu12", "nvidia-cublas", "libcublas-dev"),
    ("cufft(Xt|w)?\\.", "nvidia-cufft-cu12", "nvidia-cufft", "libcufft-dev"),
    ("cusparse(_|\\.)", "nvidia-cusparse-cu12", "nvidia-cusparse", "libcusparse-dev"),
    ("cusolver(_|Dn|Sp|Rf|Mg)", "nvidia-cusolver-cu12", "nvidia-cusolver", "libcusolver-dev"),
    ("crt/", "nvidia-cuda-nvcc-cu12", "nvidia-cuda-crt", "cuda-crt"),
    ("(cub|thrust|cuda|nv)/", "nvidia-cuda-cccl-cu12", "nvidia-cuda-cccl", "cuda-cccl"),
    (
        r"cuda(_(fp\d+|bf16|runtime|pipeline|awbarrier|device)\w*)?\.h|cooperative_groups|mma\.h"
        r"|cuComplex\.h|math_constants\.h|(vector|driver|builtin|device)_\w+\.h",
        "nvidia-cuda-runtime-cu12",
        "nvidia-cuda-runtime",
        "cuda-cudart-dev",
    ),
)


def for_compile_error(result: CompileResult, compiler: str) -> str:
    """Return advice on a badly encoded header, or on a missing one that kcache knows, or "".

    `compiler` is a name such as "NVRTC 12.9.86", which decides the package to recommend.
    """
    for path in sorted(result.trace.read):
        try:
            if file := result.trace.files[path]:
                text.canonical(file.raw, path)
        except UsageError as error:
            return str(error)
    missing = _NOT_FOUND.search(result.log)
    return _for_missing_header(missing[1], compiler) if missing else ""


def _for_missing_header(name: str, compiler: str) -> str:
    if _HOST_HEADER.fullmatch(name):
        return (
            f"NVRTC has no host headers such as <{name}>. printf, assert and the math functions"
            " are built in; <cuda/std/...> has much of the rest."
        )
    for start, wheel_12, wheel_13, conda in _PACKAGES:
        if re.match(start, name):
            wheel = wheel_12 if compiler.startswith("NVRTC 12.") else wheel_13
            return (
                f"{name} comes with the package {wheel}, or {conda} in conda-forge. Install it,"
                " and if the header is still not found, give its include folder with -I."
            )
    return ""
