from typing import Annotated

import typer

from kcache.cli import shared
from kcache.cli.output import Output
from kcache.cli.run_and_report import run


def command(
    program: Annotated[list[str], typer.Argument(metavar="COMMAND", hidden=True)],
    record: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Add each kernel that it asks for to this recording."),
    ] = None,
    frozen: Annotated[bool, typer.Option("--frozen", help="Make any compile an error.")] = False,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Run a CuPy program, with its compiles going through kcache.

    For example: kcache run --frozen -- python app.py
    """
    run(Output(as_json, quiet), program, record, frozen, cache_dir)
