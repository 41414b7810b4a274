"""Tools: the compilers that kcache can run by itself.

Each has a row in `TOOLS` and a folder here, whose `tool.py` has a `base.Tool` named `TOOL`.
"""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import NamedTuple

from kcache.model.entry import Entry
from kcache.model.request import Job
from kcache.tools.base import Tool


class Description(NamedTuple):
    """What is known of a tool without importing it."""

    title: str
    is_backend: bool  # a kernel may name it as its `backend`
    tracing_advice: str = ""  # what `doctor` suggests if the tool's includes can't be traced


TOOLS = {
    "nvrtc": Description("NVRTC", True, "use an NVRTC from 12.0 to 13.5"),
    "nvcc": Description(
        "nvcc", True, "use gcc as its host compiler, and a kcache that pip has installed"
    ),
    "nvjitlink": Description("nvJitLink", False),
    "triton": Description("Triton", False),
    "command": Description("the compiler", False),
}
BACKENDS = tuple(name for name, description in TOOLS.items() if description.is_backend)


@cache
def named(name: str) -> Tool:
    """Import a tool on first use, so that a program pays only for the ones that it needs."""
    found: Tool = import_module(f"{__name__}.{name}.tool").TOOL
    return found


def of(job: Job) -> Tool:
    """Return the tool that runs the job."""
    return named(job.compiler.tool)


def companions(entry: Entry) -> Sequence[Entry]:
    """Return `Tool.companions` of an entry, or none if no tool that is known here has built it."""
    return named(entry.tool).companions(entry) if entry.tool in TOOLS else ()
