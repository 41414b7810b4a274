"""The `Tool` for nvcc."""

from collections.abc import Iterable

from kcache.model.request import NO_FOLDER, Compiler, IncludeContext, Job, Request
from kcache.tools.base import Call, Parsed, Tool
from kcache.tools.includes.headers import Read
from kcache.tools.includes.replay import Replay
from kcache.tools.nvcc import options, toolchain, variables
from kcache.tools.nvcc.replay import GccReplay
from kcache.tools.option_syntax import check_c_strings, embeds_paths, values_of
from kcache.tools.running import Cost, Runner
from kcache.tools.source_paths import without_line_path
from kcache.util import text
from kcache.util.errors import Cause, NoCompilerError, Uncacheable, UsageError

_SECONDS = 0.7  # for a small kernel, and twice that with separate compilation


class NvccTool(Tool):
    """nvcc together with its host compiler. `toolchain.py` describes its path and identity."""

    followed_variables = (*toolchain.INPUT_VARIABLES, *toolchain.FINDING_VARIABLES)

    def identify(self, path: str) -> Compiler:
        return toolchain.identify(path)

    def parse(self, given: Iterable[str], /) -> Parsed:
        return options.parse(given)

    def is_recordable(self, option: str) -> bool:
        return options.is_recordable(option)

    def job(self, call: Call) -> Job:
        given = options.parse(call.options).options
        _check(call, given)
        # gcc takes the first \r of \r\r\n for a line end, so such a source must stay as it is.
        canonical = text.canonical_string(call.source, call.name)
        source, line = without_line_path(call.source if "\r\r\n" in call.source else canonical)
        compiler = _with_its_host(call.compiler, given)
        relative = () if compiler.missing else _checked_relative_paths(compiler.path, call.context)
        cwd = call.context.cwd if relative or values_of(given, "--pre-include") else ""
        name = "" if call.context.file else f"{NO_FOLDER}/{options.SOURCE_NAME}"
        line = line or call.context.line
        context = call.context._replace(name=name, line=line, cwd=cwd, tool=toolchain.NAME)
        paths = (context.file, context.line, cwd, *context.search) if embeds_paths(given) else ()
        request = Request(source, given, call.arch, call.emit, paths=paths)
        return Job(request, context, call.name, compiler, call.hints)

    def replay(
        self, compiler: Compiler, context: IncludeContext, read: Read, read_system: Read
    ) -> Replay:
        root = "" if compiler.missing else toolchain.of(compiler.path).root
        return GccReplay(context, read, read_system, root)

    def cost(self, job: Job) -> Cost:
        runs = 2 if options.SEPARATE in job.request.options else 1
        return Cost(_SECONDS * runs + len(job.request.source) / 50_000)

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
    check_c_strings(*given, call.context.origin)
    for folder in call.context.search:
        options.check_folder(folder)


def _checked_relative_paths(compiler_path: str, context: IncludeContext) -> tuple[str, ...]:
    """Return the relative paths that nvcc's variables name.

    Raise Uncacheable if a variable or a wrapper script has an effect that kcache can't follow.
    """
    if script := toolchain.of(compiler_path).obscure_script:
        problem = f"kcache can't tell what the script {script} does; name the real program"
        raise Uncacheable(Cause.COMPILER, problem)
    relative = variables.relative_paths(compiler_path)
    if not context.cwd and any(".." in path for path in relative):
        problem = "a variable names a path that leads out of the folder in which nvcc would run"
        raise Uncacheable(Cause.VARIABLE, problem)
    return relative


def _with_its_host(compiler: Compiler, given: tuple[str, ...]) -> Compiler:
    """Return nvcc with the host compiler that -ccbin names in `given`, or else unchanged.

    If that host compiler is not installed, return a `Compiler.absent`.
    """
    if compiler.missing or not (hosts := values_of(given, "--compiler-bindir")):
        return compiler
    try:
        return toolchain.identify(toolchain.with_host(compiler.path, hosts[-1]))
    except NoCompilerError as error:
        return Compiler.absent(compiler.tool, str(error))


TOOL = NvccTool()
