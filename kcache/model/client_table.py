"""The table of clients. A new framework needs a row here, and an adapter in clients/frameworks."""

import re
from typing import NamedTuple


class Framework(NamedTuple):
    """A Python package that compiles for itself."""

    title: str
    package: str
    oldest: str  # older releases are not served
    newest: str  # newer releases are served, if they have the functions that the adapter needs
    # A shared library that it loads, as a part of that file's path, and the package that has it. A
    # check uses them to notice a process that has the framework, but not its adapter.
    library: str
    library_package: str

    def is_too_old(self, version: str) -> bool:
        return _minor(version) < _minor(self.oldest)

    def is_newer_than_tested(self, version: str) -> bool:
        return _minor(version) > _minor(self.newest)


class ClientRow(NamedTuple):
    """One choice of the `clients` setting."""

    watches: str  # what an audit says that it has watched
    modules: tuple[str, ...] = ()  # each is patched as soon as the program has imported it
    framework: Framework | None = None


CLIENTS = {
    "cupy": ClientRow("CuPy", ("cupy.cuda.compiler",)),
    "native": ClientRow("NVRTC, nvJitLink, ptxas, the driver's JIT"),
    "commands": ClientRow("nvcc, gcc, g++, clang"),
    "triton": ClientRow(
        "Triton", ("triton",), Framework("Triton", "triton", "3.4", "3.9", "/libtriton.", "triton")
    ),
    "inductor": ClientRow(
        "torch.compile",
        (
            "torch._inductor.utils",
            "torch._inductor.codecache",
            "torch._functorch._aot_autograd.autograd_cache",
            "torch._functorch.aot_autograd",
            "torch._inductor.compile_fx",
            "torch._inductor.triton_bundler",
            "torch._inductor.runtime.autotune_cache",
            "torch._inductor.compile_worker.subproc_pool",
        ),
        Framework("PyTorch", "torch", "2.11", "2.16", "/libtorch_python.", "torch"),
    ),
    "jax": ClientRow("JAX", ("jax",), Framework("JAX", "jax", "0.7", "0.11", "/jaxlib/", "jaxlib")),
}
FRAMEWORKS = {name: row.framework for name, row in CLIENTS.items() if row.framework}


def watched_imports() -> str:
    """Return the table as text for the import hook, which can't import kcache to read it.

    Each word is `MODULE=CLIENT` for a module to patch, or a `library_package` alone.
    """
    patched = [f"{module}={name}" for name, row in CLIENTS.items() for module in row.modules]
    return " ".join([*patched, *(each.library_package for each in FRAMEWORKS.values())])


def _minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
