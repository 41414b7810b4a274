"""nvcc behind the seam for tools."""

import shlex
from collections.abc import Iterable, Mapping

from kcache.model.entry import Entry
from kcache.model.request import NO_FOLDER, Compiler, Job, Request, Site
from kcache.support import text
from kcache.support.errors import NoCompilerError, UsageError
from kcache.tools.includes import Read, Replay
from kcache.tools.line_paths import without_line_path
from kcache.tools.nvcc import options, toolchain
from kcache.tools.nvcc.replay import GccReplay
from kcache.tools.tool import Call, Cost, Parsed, Runner, Tool

_SECONDS = 0.7  # for a small kernel, and twice that with separate compilation


class NvccTool:
    """See `Tool`."""

    environment: Mapping[str, str] = {}

    def identify(self, path: str) -> Compiler:
        return toolchain.identify(path)

    def parse(self, given: Iterable[str], /) -> Parsed:
        return options.parse(given)

    def is_recordable(self, option: str) -> bool:
        return options.is_recordable(option)

    def job(self, call: Call) -> Job:
        given = options.parse(call.options).options
        _check(call, given)
        # gcc would take the first of \r\r\n for a line end of its own.
        canonical = text.canonical_string(call.source, call.name)
        source, line = without_line_path(call.source if "\r\r\n" in call.source else canonical)
        cwd = call.site.cwd if options.values(given, "--pre-include") else ""
        site = call.site._replace(line=line or call.site.line, cwd=cwd, tool=toolchain.NAME)
        site = site._replace(name="" if site.file else f"{NO_FOLDER}/{options.SOURCE_NAME}")
        paths = (site.file, site.line, cwd, *site.search) if options.embeds_paths(given) else ()
        request = Request(source, given, call.arch, call.emit, paths=paths)
        if not (compiler := _with_its_host(call.compiler, given)).missing:
            _check_toolchain(compiler.path)
        return Job(request, site, call.name, compiler, call.hints)

    def needs_linking(self, request: Request) -> bool:
        return False

    def replay(self, compiler: Compiler, site: Site, read: Read, read_once: Read) -> Replay:
        root = "" if compiler.missing else toolchain.of(compiler.path).root
        return GccReplay(site, read, read_once, root)

    def cost(self, job: Job) -> Cost:
        is_separate = options.SEPARATE in job.request.options
        return Cost(_SECONDS * (1 + is_separate) + len(job.request.source) / 50_000)

    def doubt(self, entry: Entry, job: Job) -> str:
        return ""

    def start(self, compiler: Compiler, scratch: str) -> Runner:
        from kcache.tools.nvcc.runner import NvccRunner

        return NvccRunner(compiler, scratch)


def _check(call: Call, given: tuple[str, ...]) -> None:
    if call.name_expressions:
        raise UsageError('nvcc takes no name expressions; declare the kernels extern "C"')
    if call.headers or call.binaries:
        raise UsageError("nvcc takes no headers in memory; put them in files")
    if call.emit != "cubin" and (call.emit != "ptx" or options.SEPARATE in given):
        raise UsageError(f"nvcc makes a cubin here, or PTX without -dc, but no {call.emit}")
    for word in (*given, call.site.origin):
        if b"\0" in text.checked(word, repr(word)):
            raise UsageError(f"{word!r} holds a NUL character")
    for folder in call.site.search:
        options.check_folder(folder)


def _check_toolchain(path: str) -> None:
    if script := (found := toolchain.of(path)).obscure_script:
        raise UsageError(f"kcache can't tell what the script {script} does; name the real program")
    try:
        options.parse(shlex.split(found.flags))
    except (UsageError, ValueError) as error:
        raise UsageError(f"in NVCC, NVCC_PREPEND_FLAGS or NVCC_APPEND_FLAGS: {error}") from None


def _with_its_host(compiler: Compiler, given: tuple[str, ...]) -> Compiler:
    """A call may name a host compiler of its own."""
    if compiler.missing or not (hosts := options.values(given, "--compiler-bindir")):
        return compiler
    try:
        return toolchain.identify(toolchain.with_host(compiler.path, hosts[-1]))
    except NoCompilerError as error:
        return Compiler.absent(compiler.tool, str(error))


TOOL: Tool = NvccTool()
