from typing import Annotated

from typer import Argument, Context, Option

from kcache.cli import running, shared
from kcache.cli.output import Output
from kcache.run.checks import Checks


def _complete_library() -> list[str]:
    from kcache.folders.libraries import LIBRARIES

    return list(LIBRARIES)


def command(
    ctx: Context,
    program: Annotated[list[str], Argument(metavar="COMMAND", hidden=True)],
    record: Annotated[
        str | None,
        Option(metavar="FILE", help="Add each kernel that it asks for to this recording."),
    ] = None,
    folder: Annotated[
        list[str] | None,
        Option(
            metavar="NAME|PATH",
            help="Record this library's cache folder too, such as vllm's, warp's or jax's.",
            autocompletion=_complete_library,
        ),
    ] = None,
    pin: Annotated[
        str | None, shared.pin_option("Put this release's folders in place first.")
    ] = None,
    warm: Annotated[
        list[str] | None,
        Option(
            metavar="RECORDING", help="Build this recording on idle cores, ahead of the program."
        ),
    ] = None,
    frozen: Annotated[
        bool, Option("--frozen", help="Fail on CuPy's misses, and warn of any other.")
    ] = False,
    audit: Annotated[
        bool,
        Option("--audit", help="Compile what is missing, list it, and exit 1 if anything was."),
    ] = False,
    strict: shared.Strict = False,
    allow: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Let these kernels, or this client's, miss in a check."),
    ] = None,
    report_file: Annotated[
        str | None,
        Option("--report", metavar="FILE", help="Write the run's hits and misses here, as JSON."),
    ] = None,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> int:
    """Run a program, with its compiles going through kcache.

    It serves CuPy, Triton, torch.compile, JAX, and every call to NVRTC and nvJitLink. An audit also
    counts runs of nvcc and ptxas, and the driver's JIT. Statically linked compilers are not seen.

    For example: kcache run --frozen -- python app.py
    """
    # `app.main` prints errors as JSON if it saw --json, but that may have been the program's.
    ctx.obj.as_json = as_json
    checks = Checks(record, audit, strict, report_file, allow or (), pin, folder or ())
    return running.run(Output(as_json, quiet), program, checks, frozen, warm or (), cache_dir)
