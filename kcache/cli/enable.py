import sys

from kcache.cli import shared
from kcache.cli.output import Output
from kcache.run import enabling


def command(as_json: shared.Json = False, quiet: shared.Quiet = False) -> None:
    """Have this Python environment use kcache, with no `kcache run`.

    It covers the Python programs that start from now on, such as notebooks and workers. Run it
    again after you upgrade kcache.
    """
    output = Output(as_json, quiet)
    enabling.enable()
    output.line(f"Python programs in {sys.prefix} now use kcache; `kcache disable` undoes that")
    output.result(enabled=True, file=enabling.path())
