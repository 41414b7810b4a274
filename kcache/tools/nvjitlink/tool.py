"""The `Tool` for nvJitLink. `inputs.py` describes the source of a link."""

import re
from collections.abc import Iterable, Mapping, Sequence

from kcache.model import targets
from kcache.model.entry import Entry
from kcache.model.request import Compiler, Job, Request
from kcache.tools import library_identity, ptxas
from kcache.tools.base import KEEP_MEMORY_MAPPED, Call, Parsed, Tool
from kcache.tools.nvjitlink import chain, inputs
from kcache.tools.running import Cost, Runner
from kcache.util.errors import UsageError

NAME = "nvjitlink"

# Options that read and write no file, and that log the same text each time.
_KNOWN = (
    r"-(lto|ptx|g|r|lineinfo|O\d|optimize-unused-variables|nvvm-latest|no-cache|verbose"
    r"|device-stack-protector(=\w+)?|Ofc=\w+|(kernels|variables)-used=[\w*$.]+"
    r"|(maxrregcount|split-compile(-extended)?|jump-table-density|ftz|prec-div|prec-sqrt|fma)=\w+"
    rf"|Xptxas={ptxas.HARMLESS_OPTION})"
)


class LinkTool(Tool):
    """nvJitLink. Its options keep their spelling and their order."""

    # Turn off nvJitLink's own cache, as --no-cache does for NVRTC. It then needs no GPU either.
    environment: Mapping[str, str] = {
        "CUDA_CACHE_DISABLE": "1",
        "CUDA_VISIBLE_DEVICES": "",
        **KEEP_MEMORY_MAPPED,
    }
    followed_variables = ("NV_NVVM_VERSION", "LIBNVVM_NVVM_VERSION", "NVVM_IR_VER_CHK")

    def identify(self, path: str) -> Compiler:
        return Compiler(NAME, path, library_identity.of(path, "nvJitLink"))

    def parse(self, given: Iterable[str], /) -> Parsed:
        words = list(given)
        options = tuple(word for word in words if not word.startswith("-arch="))
        for option in options:
            if not self.is_recordable(option):
                raise UsageError(f"kcache can't tell what nvJitLink would do for {option}")
        return Parsed(options, (), tuple(w[len("-arch=") :] for w in words if w not in options))

    def is_recordable(self, option: str) -> bool:
        return bool(re.fullmatch(_KNOWN, option))

    def job(self, call: Call) -> Job:
        options, listed = self.parse(call.options).options, inputs.read(call.source)
        names = [str(number) for number, each in enumerate(listed) if not each.is_file]
        if set(names) != call.binaries.keys():
            raise UsageError(f"{call.name} lacks some of the inputs that it lists")
        if call.emit not in (targets.ADDED, "ptx" if "-ptx" in options else "cubin"):
            raise UsageError(f"with these options nvJitLink makes no {call.emit}")
        binaries = tuple((name, call.binaries[name]) for name in names)
        request = Request(call.source, options, call.arch, call.emit, binaries=binaries)
        return Job(request, call.context._replace(cwd="", tool=NAME), call.name, call.compiler)

    def needs_linking(self, request: Request) -> bool:
        return "-r" in request.options or request.emit == targets.ADDED

    def cost(self, job: Job) -> Cost:
        return Cost(0.3 if "-lto" in job.request.options else 0.02)

    def companions(self, entry: Entry) -> Sequence[Entry]:
        return chain.step_entries(entry)

    def start(self, compiler: Compiler, scratch: str) -> Runner:
        from kcache.tools.nvjitlink.runner import LinkRunner

        return LinkRunner(compiler, scratch)


TOOL = LinkTool()
