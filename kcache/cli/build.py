from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kcache.api import Cache
from kcache.cache.outcome import Outcome, Progress
from kcache.cli import shared
from kcache.cli.outcomes import exit_status, run_and_show
from kcache.cli.output import Output
from kcache.inputs.kernel import Kernel, define_option
from kcache.model import targets
from kcache.tools import BACKENDS
from kcache.util.errors import UsageError


def define_options(defines: list[str] | None) -> list[str]:
    """Turn the NAME or NAME=VALUE arguments of -D into compiler options."""
    parts = (define.partition("=") for define in defines or ())
    return [define_option(name, value if equals else None) for name, equals, value in parts]


def command(
    files: Annotated[list[str], Argument(metavar="FILE", hidden=True)],
    arch: shared.Arch = None,
    define: shared.Define = None,
    include: shared.Include = None,
    option: shared.CompilerOption = None,
    backend: Annotated[
        str,
        Option(
            metavar="NAME", help="nvrtc or nvcc.", autocompletion=shared.complete_from(*BACKENDS)
        ),
    ] = BACKENDS[0],
    name_expression: Annotated[
        list[str] | None,
        Option(metavar="EXPR", help="Instantiate a template, as in 'scale<float>'."),
    ] = None,
    emit: Annotated[
        str | None,
        Option(
            metavar="KIND",
            help="cubin (the default), ptx or ltoir.",
            autocompletion=shared.complete_from(*targets.EMITS),
        ),
    ] = None,
    no_cupy_defaults: Annotated[
        bool, Option("--no-cupy-defaults", help="Add none of RawModule's options and headers.")
    ] = False,
    destination: Annotated[
        str | None, Option("-o", "--output", metavar="FILE", help="Also write the binary here.")
    ] = None,
    jobs: shared.Jobs = None,
    timeout: shared.Timeout = None,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> int:
    """Compile source files into the store."""
    output = Output(as_json, quiet)
    output.will_write(destination, files[0])
    if listed := [file for file in files if file.endswith((".toml", ".jsonl"))]:
        raise UsageError(f"{listed[0]} is not a source; use `kcache warm`")
    several = UsageError("-o takes one binary, so give one file and one target")
    if destination and (len(files) > 1 or len(targets.parse(arch or ())) > 1):
        raise several
    kernels = [
        Kernel(
            Path(file),
            include=include or (),
            options=[*(option or ()), *define_options(define)],
            name_expressions=name_expression or (),
            emit=emit,
            cupy_defaults=not no_cupy_defaults,
            backend=backend,
        )
        for file in files
    ]
    with Cache(cache_dir, timeout=timeout) as cache:

        def work(progress: Progress) -> list[Outcome]:
            outcomes = cache.build(*kernels, arch=arch or (), jobs=jobs, progress=progress)
            if destination and len(outcomes) > 1:
                raise several
            if destination and outcomes[0].binary:
                output.save(destination, outcomes[0].binary)
            return outcomes

        return exit_status(run_and_show(output, work, cache.directory, lists_hits=True))
