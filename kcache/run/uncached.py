"""The compiles that kcache can see but not cache: some compiler commands, and the driver's JIT.

The C library is in every process of a run. It logs each command and library that watched.py
names, and this module decides what that means.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from kcache.ipc.run_state import Event
from kcache.model.reasons import Bypass, BypassReason
from kcache.model.request import COMMANDS
from kcache.run import watched

_CLANG = r"clang(\+\+)?(-[\d.]+)?"
_INPUTS = (".cu", ".ptx", ".cup", ".ii")
_IMPLYING_INPUT = {"-x=cu", "--x=cu", "--options-file", "-optf"}
_QUERIES = {"--version", "-V", "--help", "-h", "--dryrun", "-dryrun", "-E", "-M", "-MM"}


class Uncached(NamedTuple):
    """One compile. `client` is nvcc, ptxas, driver, or for clang, commands."""

    name: str
    client: str
    bypass: Bypass


def compiles(events: Sequence[Event]) -> Iterator[Uncached]:
    """Yield the compiles in a run's events that no client has counted."""
    compiling = Counter[int]()  # the frameworks' compiles that are under way, by process
    with_stock_triton = set()  # the processes whose ptxas goes by that name, for `--allow triton`
    for event in events:
        if event["kind"] == "compiling":
            compiling[event["pid"]] += event["change"]
        elif event["kind"] == "uncovered" and event["client"] == "triton":
            with_stock_triton.add(event["pid"])
        elif event["kind"] == "loaded":
            path, command = _file_name(event), watched.command_of(event)
            is_counted = path != "nvcc" and (event["under_nvcc"] or compiling[event["parent"]])
            if path in watched.COMMANDS and not is_counted and (name := _input_of(command)):
                name = "triton" if path != "nvcc" and event["parent"] in with_stock_triton else name
                yield Uncached(name, path.partition("-")[0], Bypass(BypassReason.COMMAND))
            elif re.fullmatch(_CLANG, path) and (name := _source_of_clang(command)):
                bypass = Bypass(BypassReason.COMMAND)
                if not event["under_nvcc"]:
                    yield Uncached(f"{name}@clang", COMMANDS, bypass)
            elif path.startswith(watched.DRIVER_JIT) and not compiling[event["pid"]]:
                program = os.path.basename(command[0]) if command else "a program"
                detail = "it has loaded its PTX compiler"
                yield Uncached(f"PTX@{program}", "driver", Bypass(BypassReason.DRIVER, detail))


def unseen_compilers(events: Sequence[Event]) -> list[str]:
    """Return the names of the loaded libraries that are known to compile where kcache can't see."""
    files = {_file_name(event) for event in events if event["kind"] == "loaded"}
    return [
        name for start, name in watched.UNSEEN.items() if any(x.startswith(start) for x in files)
    ]


def _input_of(command: Sequence[str]) -> str:
    """Return the name of the file that a command compiles, or "" if it only asks or links."""
    if _QUERIES.intersection(command):
        return ""
    after = list(pairwise(command))
    words = [word for before, word in after if before not in ("-o", "--output-file")]
    named = [word for word in words if word.endswith(_INPUTS) and not word.startswith("-")]
    # With any other ending, a flag says that the input is CUDA, or holds the input itself.
    is_implied = ("-x", "cu") in after or _IMPLYING_INPUT.intersection(command)
    if not named and (is_implied or (words and "ptxas" in os.path.basename(command[0]))):
        named = [word for word in words if not word.startswith("-")][-1:] or ["stdin"]
    return os.path.basename(named[0]) if named else ""


def _source_of_clang(command: Sequence[str]) -> str:
    """Like `_input_of`. A stage that clang runs as a process of its own does not count again."""
    from kcache.tools.command import arguments

    options = arguments.parse(command[1:], is_nvcc=False)
    is_skipped = _QUERIES.intersection(command) or any(x.startswith("-cc1") for x in command)
    return "" if is_skipped else os.path.basename("".join(arguments.sources(options, False)[0][:1]))


def _file_name(event: Event) -> str:
    return os.path.basename(watched.path_of(event))
