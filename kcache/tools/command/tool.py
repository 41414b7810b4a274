"""The `Tool` for compiler commands. A compiler's path is that of nvcc, gcc or g++ itself."""

import os
from collections.abc import Iterable, Iterator

from kcache.model import targets
from kcache.model.entry import Entry
from kcache.model.reasons import Change
from kcache.model.request import Compiler, IncludeContext, Job
from kcache.tools.base import Call, Parsed, Tool
from kcache.tools.command import arguments, compilers, folders, jobs, recordable
from kcache.tools.command.facts import Facts
from kcache.tools.running import Cost, Runner
from kcache.util.stat_cache import StatCache

_SECONDS = 1  # a recording has the time of any command that takes much longer


class CommandTool(Tool):
    """A request's source is the text of the command's first source, and its options are the rest.

    Every file that the command reads, that source too, is among its entry's traced inputs.
    """

    def identify(self, path: str) -> Compiler:
        return compilers.identify(path)

    def parse(self, given: Iterable[str], /) -> Parsed:
        return Parsed(tuple(given), (), ())

    def is_recordable(self, option: str) -> bool:
        """Return whether either compiler may get the option. The runner checks for its own."""
        parsed = ((arguments.of_request([option], x), x) for x in (False, True))
        return any(len(found) == 1 and recordable.is_recordable(found[0], x) for found, x in parsed)

    def job(self, call: Call) -> Job:
        options = jobs.with_actual_paths(call)
        if call.arch != targets.DEFAULT and arguments.plain_target(options):
            options = arguments.retargeted(options, call.arch)
        job = jobs.of(
            call, options, jobs.described(options, call.context.library, call.context.cwd)
        )
        source = os.path.normpath(job.context.file)
        if folders.installed(call.compiler.path).match(source):
            return job
        return job._replace(generated={**job.generated, source: call.source})

    def cost(self, job: Job) -> Cost:
        return Cost(_SECONDS)

    def start(self, compiler: Compiler, scratch: str) -> Runner:
        from kcache.tools.command.runner import CommandRunner

        return CommandRunner(compiler, scratch)

    def files_read(self, entry: Entry, context: IncludeContext) -> Iterable[str]:
        actual = folders.Folders(context.search).actual
        return (os.path.join(context.cwd, actual(x.name)) for x in entry.inputs.includes.headers)

    def source_in(self, file: str) -> str:
        return jobs.source_text(file)

    def changed_inputs(
        self, entry: Entry, job: Job, diffs: bool, stat_cache: StatCache | None = None
    ) -> Iterator[Change]:
        # Another command's folders have other numbers, so its inputs can't be compared.
        then, now = (
            [each for each in request.options if "%" in each]
            for request in (entry.inputs.request, job.request)
        )
        return Facts(job).changes(entry, diffs, stat_cache) if then == now else iter(())


TOOL = CommandTool()
