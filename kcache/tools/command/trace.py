"""Read the notes of native/command_tracer, which watches every stage of a command.

A note is a tag, a letter for its stage, and a text whose parts are joined by `_SEPARATOR`.

    r  a file that was read, and its status     w  a file that was written
    +  a path that was found                    -  a path that was not
    l  a path, and what it was resolved to      d  a folder that was listed
    v  a variable that was read                 b  a library that is part of a stage
    p  a stage's path, real path and words      x  a stage is being started; X, if that has failed
    f  the path that a `__FILE__` has given     F  a front end whose `__FILE__` is not watched
    h  the ending of a temporary file that has the hash of the source's path: as the module's id, or
       in a function's name
    n  an array in PTX that starts as a path does
    ?  why the command can't be cached

The stages are the front end (c), the assembler (a), the linker (l), nvcc's query for GPUs (q), and
any other (o).
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from kcache.tools.command import compilers
from kcache.util import libraries
from kcache.util.errors import Cause, Uncacheable

FILE_BYTES = 32 << 20  # as in native/trace_file.h
DESCRIPTOR, OVERLAY, _HASH = "KCACHE_TRACE", "KCACHE_TRACE_OVERLAY", "KCACHE_TRACE_HASH"

_SEPARATOR = "\x1f"
# The programs that are known to reach files and variables only in ways that the tracer sees.
_STAGES = (
    rf"{compilers.NAME}|([\w.-]+-)?(as|ld|ld\.bfd)|cc1|cc1plus|collect2"
    r"|cudafe\+\+|cicc|ptxas|fatbinary|nvlink|__nvcc_device_query|ccache"
)
_SHELLS = ("sh", "dash", "bash")
_EXPANDED_BY_A_SHELL = r"`|\$(?!CICC_PATH\b)"  # which nvcc.profile sets


class Stage(NamedTuple):
    """One program that has run as part of a command."""

    path: str
    name: str  # of the real program
    words: list[str]


def variables_for(given: Mapping[str, str], tracer: str, path_hash: bytes) -> dict[str, str]:
    """Return the environment in which a command runs under the library `tracer`."""
    if not libraries.path("command_tracer"):
        raise Uncacheable(Cause.COMPILER, "kcache's tracer is not installed")
    preloaded = ":".join(filter(None, [tracer, given.get("LD_PRELOAD")]))
    # If nvcc's host compiler is a link to ccache, a hit there would leave no trace.
    ours = {"LD_PRELOAD": preloaded, "CCACHE_DISABLE": "1", _HASH: path_hash.decode()}
    return {name: value for name, value in given.items() if name[:1] != "("} | ours


class Trace:
    """The notes of one run. Raises Uncacheable if they can't be the whole story."""

    def __init__(self, data: bytes) -> None:
        size = int.from_bytes(data[:8], "little")
        if not 0 < size <= len(data) - 8:
            raise Uncacheable(Cause.COMPILER, "it was not traced, or tries too many files")
        notes = os.fsdecode(data[8 : 8 + size]).split("\0")[:-1]
        self._notes: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for note in dict.fromkeys(notes):
            if note[1:2] != "q" or note[0] == "p":
                self._notes[note[:1]].append((note[1:2], note[2:]))
        for why in self.texts("?"):
            raise Uncacheable(Cause.COMPILER, why)
        tags = "".join([note[:1] for note in notes])
        if "" in self._notes or tags.count("p") != 1 + tags.count("x") - tags.count("X"):
            raise Uncacheable(Cause.COMPILER, "one of its programs could not be traced")
        parts = (each.split(_SEPARATOR) for each in self.texts("p"))
        ran = [Stage(path, os.path.basename(real), words) for path, real, *words in parts]
        self.stages = [stage for stage in ran if not _is_a_plain_shell(stage)]
        for stage in self.stages:
            if not re.fullmatch(_STAGES, stage.name):
                raise Uncacheable(Cause.COMPILER, f"kcache can't tell what {stage.path} does")

    def texts(self, tag: str) -> list[str]:
        return [content for _, content in self._notes[tag]]

    def parts(self, tag: str) -> list[tuple[str, str, str]]:
        """Return the stage, the first part and the second of each note with this tag."""
        return [(stage, *x.partition(_SEPARATOR)[::2]) for stage, x in self._notes[tag]]

    def has_word(self, pattern: str) -> bool:
        """Return whether any stage was given such an argument."""
        matches = re.compile(pattern).fullmatch
        return any(any(map(matches, stage.words[1:])) for stage in self.stages)


def _is_a_plain_shell(stage: Stage) -> bool:
    """Return whether a stage is a shell through which nvcc runs another, with no variables."""
    is_shell = stage.name in _SHELLS and stage.words[1:2] == ["-c"]
    return is_shell and not re.search(_EXPANDED_BY_A_SHELL, stage.words[-1])
