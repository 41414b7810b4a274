"""NVRTC behind the seam for tools."""

from collections.abc import Iterable, Mapping, Sequence

from kcache.model.entry import Entry
from kcache.model.request import Compiler, Job, Request, Site
from kcache.tools import library_identity
from kcache.tools.includes.replay import Read, Replay
from kcache.tools.nvrtc import canonical, legacy, options
from kcache.tools.tool import KEEP_MEMORY_MAPPED, Call, Cost, Parsed, Runner, Tool

NAME = "nvrtc"


class NvrtcTool:
    """See `Tool`. What only a miss needs is imported then, so that a hit does not pay for it."""

    environment: Mapping[str, str] = {
        "TZ": "UTC",
        **KEEP_MEMORY_MAPPED,
    }  # for __DATE__ and __TIME__

    followed_variables: Sequence[str] = ("NV_NVVM_VERSION", "NVVM_IR_VER_CHK")

    def identify(self, path: str) -> Compiler:
        return Compiler(NAME, path, library_identity.of(path, "NVRTC"))

    def parse(self, given: Iterable[str], /) -> Parsed:
        return options.parse(given)

    def is_recordable(self, option: str) -> bool:
        return options.is_recordable(option)

    def job(self, call: Call) -> Job:
        return canonical.job(call)

    def needs_linking(self, request: Request) -> bool:
        return options.is_relocatable(request.options, request.emit)

    def replay(self, compiler: Compiler, site: Site, read: Read, read_once: Read) -> Replay:
        return Replay(site, read, on_trust=bool(compiler.missing))

    def cost(self, job: Job) -> Cost:
        from kcache.tools.nvrtc.pch import leading_includes

        return leading_includes.cost(job)

    def doubt(self, entry: Entry, job: Job) -> str:
        return legacy.about(entry, job)

    def companions(self, entry: Entry) -> Sequence[Entry]:
        return ()

    def start(self, compiler: Compiler, scratch: str) -> Runner:
        from kcache.tools.nvrtc.runner import NvrtcRunner

        return NvrtcRunner(compiler, scratch)


TOOL: Tool = NvrtcTool()
