import sys

from kcache.cli import shared
from kcache.cli.output import Output
from kcache.run import enabling


def command(as_json: shared.Json = False, quiet: shared.Quiet = False) -> None:
    """Undo `kcache enable`."""
    output = Output(as_json, quiet)
    enabling.disable()
    output.line(f"Python programs in {sys.prefix} now use kcache only under `kcache run`")
    output.result(enabled=False, file=enabling.path())
