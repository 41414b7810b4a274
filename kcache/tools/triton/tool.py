"""The `Tool` for Triton. A request's source is the IR that Triton's front end has made.

The front end runs in the program, since any Python value may reach the IR. The stages after it
depend only on that text and the options, so they can be built ahead, with no GPU.
"""

import glob
import os
import re
import struct
from collections.abc import Iterable, Mapping
from functools import lru_cache

from kcache.model import targets
from kcache.model.request import TRITON, Compiler, Job, Request, digest_of
from kcache.tools import elf, library_identity, variables
from kcache.tools.base import Call, Parsed, Tool
from kcache.tools.running import Cost, Runner
from kcache.tools.triton import options
from kcache.util import text
from kcache.util.errors import Cause, NoCompilerError, Uncacheable

# The variables that choose another ptxas, and the names of the ones that Triton comes with.
PTXAS_VARIABLES = {"TRITON_PTXAS_PATH": "ptxas", "TRITON_PTXAS_BLACKWELL_PATH": "ptxas-blackwell"}
LIBDEVICE = "backends/nvidia/lib/libdevice.10.bc"  # below Triton's folder

_BACK_END = ("*.py", "backends/*.py", "backends/nvidia/*.py", LIBDEVICE)
_SECONDS_PER_BYTE = 1.5e-5  # of IR; only the order of the estimates matters


class TritonTool(Tool):
    """Triton's back end for NVIDIA's GPUs. A compiler's path is the folder of the package."""

    environment: Mapping[str, str] = {"TRITON_BACKENDS_IN_TREE": "1"}  # load no plug-in
    followed_variables = (*PTXAS_VARIABLES, *options.VARIABLES)

    def identify(self, path: str) -> Compiler:
        return identify(path, "")

    def parse(self, given: Iterable[str], /) -> Parsed:
        canonical = tuple(sorted(given))
        options.decode(canonical)
        return Parsed(canonical, (), ())

    def is_recordable(self, option: str) -> bool:
        return options.is_harmless(option)

    def job(self, call: Call) -> Job:
        canonical = self.parse(call.options).options
        for option in canonical:
            if not options.is_harmless(option):
                raise Uncacheable(Cause.OPTION, f"kcache can't tell what Triton does for {option}")
        # Gluon's IR has its target built in, as code for a target with the suffix `a` has.
        arch = f"sm_{targets.number(call.arch)}{'a' if options.GLUON in canonical else ''}"
        libraries = tuple(call.binaries.items())
        request = Request(call.source, canonical, arch, "cubin", binaries=libraries)
        return Job(request, call.context._replace(cwd="", tool=TRITON), call.name, call.compiler)

    def cost(self, job: Job) -> Cost:
        return Cost(0.1 + len(job.request.source) * _SECONDS_PER_BYTE)

    def start(self, compiler: Compiler, scratch: str) -> Runner:
        from kcache.tools.triton.runner import TritonRunner

        def identity() -> str:
            _identify.cache_clear()
            return identify(compiler.path, compiler.variables).identity

        return TritonRunner(compiler, scratch, self.environment, identity)


TOOL = TritonTool()


def identify(folder: str, assignments: str) -> Compiler:
    """Return the Triton in `folder`, with the ptxas that `assignments` to `PTXAS_VARIABLES` choose.

    A ptxas counts by its content, not by its path. Raise NoCompilerError if a file is unreadable.
    """
    return _identify(folder, assignments, library_identity.signature(f"{folder}/_C/libtriton.so"))


@lru_cache(8)
def _identify(folder: str, assignments: str, _signature: object) -> Compiler:
    chosen = variables.as_mapping(assignments)
    try:
        version = re.search(r"__version__ = ['\"](.*?)['\"]", text.read(f"{folder}/__init__.py"))
        name = f"Triton {version[1] if version else 'of unknown version'}"
        files = [path for x in _BACK_END for path in glob.glob(f"{glob.escape(folder)}/{x}")]
        facts = [(path.removeprefix(folder), library_identity.fingerprint(path)) for path in files]
        for variable, program in PTXAS_VARIABLES.items():
            if ptxas := chosen.get(variable):
                name += f" with {program} {_version_of(ptxas)}"
            if os.path.exists(ptxas := ptxas or f"{folder}/backends/nvidia/bin/{program}"):
                facts.append((program, library_identity.fingerprint(ptxas)))
    except OSError as error:
        raise NoCompilerError(f"can't read {error.filename}: {error.strerror}") from None
    facts.append(("library", library_identity.build_of(f"{folder}/_C/libtriton.so")))
    build = digest_of(sorted(facts))[:40]
    return Compiler(TRITON, folder, f"{name} (build {build})", variables=assignments)


def _version_of(ptxas: str) -> str:
    try:
        with elf.mapped(ptxas) as file:
            return file.search(".rodata", elf.CUDA_VERSION)
    except (ValueError, LookupError, OverflowError, struct.error):
        raise NoCompilerError(f"{ptxas} is not a ptxas, and may run any other program") from None
