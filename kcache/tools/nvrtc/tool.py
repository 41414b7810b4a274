"""The `Tool` for NVRTC."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from kcache.model.request import NO_FOLDER, Compiler, IncludeContext, Job, Request, digest_of
from kcache.tools import library_identity
from kcache.tools.base import KEEP_MEMORY_MAPPED, Call, Parsed, Tool
from kcache.tools.nvrtc import options
from kcache.tools.option_syntax import check_c_strings, embeds_paths
from kcache.tools.source_paths import without_line_path
from kcache.util import text
from kcache.util.errors import Cause, Uncacheable, UsageError

if TYPE_CHECKING:
    from kcache.tools.running import Cost, Runner

NAME = "nvrtc"


class NvrtcTool(Tool):
    """NVRTC. Modules that only a miss needs are imported lazily, to keep a hit fast."""

    # The time zone is for __DATE__ and __TIME__.
    environment: Mapping[str, str] = {"TZ": "UTC", **KEEP_MEMORY_MAPPED}
    followed_variables = ("NV_NVVM_VERSION", "NVVM_IR_VER_CHK")

    def identify(self, path: str) -> Compiler:
        return Compiler(NAME, path, library_identity.of(path, "NVRTC"))

    def parse(self, given: Iterable[str], /) -> Parsed:
        return options.parse(given)

    def is_recordable(self, option: str) -> bool:
        return options.is_recordable(option)

    def job(self, call: Call) -> Job:
        return _canonical_job(call)

    def needs_linking(self, request: Request) -> bool:
        return options.is_relocatable(request.options, request.emit)

    def cost(self, job: Job) -> "Cost":
        from kcache.tools.nvrtc.pch import leading_includes

        return leading_includes.cost(job)

    def pch_seed(self, job: Job) -> Job:
        from kcache.tools.nvrtc.pch import leading_includes

        includes = leading_includes.split(job.request, job.hints).prefix
        return job._replace(request=replace(job.request, source=includes, name_expressions=()))

    def start(self, compiler: Compiler, scratch: str) -> "Runner":
        from kcache.tools.nvrtc.runner import NvrtcRunner

        return NvrtcRunner(compiler, scratch)


TOOL = NvrtcTool()


def _canonical_job(call: Call) -> Job:
    source, line = _source(call.source, call.name)
    in_memory = sorted((k, text.canonical_string(v, k)) for k, v in call.headers.items())
    if any(key.startswith("/") for key, _ in in_memory):
        problem = "an in-memory header needs a relative name, such as 'config.h'"
        raise Uncacheable(Cause.HEADER_NAME, problem)
    if call.binaries:
        raise UsageError("NVRTC takes no binary input")
    expressions = tuple(sorted(set(call.name_expressions)))
    check_c_strings(*expressions, *call.headers)
    given = tuple(call.options)
    canonical, context = _options_and_context(given, call.emit, call.context, bool(in_memory))
    context = context._replace(line=line) if line else context
    if options.is_relocatable(canonical, call.emit) and not (context.file or context.name):
        # Modules that are linked together need names of their own.
        unique = digest_of(("name", part) for part in (source, *canonical))[:16]
        context = context._replace(name=f"{NO_FOLDER}/{unique}.cu")
    paths: tuple[str, ...] = ()
    if embeds_paths(canonical):
        paths = (context.file or context.name, context.line, context.cwd, *context.search)
    request = Request(source, canonical, call.arch, call.emit, expressions, tuple(in_memory), paths)
    return Job(request, context, call.name, call.compiler, call.hints)


@lru_cache(64)  # a program's calls mostly differ only in their source
def _options_and_context(
    given: tuple[str, ...], emit: str, context: IncludeContext, has_headers_in_memory: bool
) -> tuple[tuple[str, ...], IncludeContext]:
    """Return the canonical options, and the context without its `cwd` unless NVRTC may use it."""
    canonical = options.parse(given).options
    check_c_strings(*canonical, context.origin, context.cwd, context.line, *context.search)
    if emit == "ltoir":  # which implies this option
        canonical = tuple(option for option in canonical if option != options.LTO)
    is_named_below_cwd = context.name.startswith(f"{context.cwd}/")
    uses_cwd = has_headers_in_memory or is_named_below_cwd or options.may_use_cwd(canonical)
    return canonical, context if uses_cwd else context._replace(cwd="")


@lru_cache(2)  # so that the cells of a matrix share one copy of their source
def _source(source: str, name: str) -> tuple[str, str]:
    return without_line_path(text.canonical_string(source, name))
