"""Find the folders that a command's result shows, and that therefore must not move."""

import os
import re
from collections.abc import Sequence

from kcache.model.entry import Lookup
from kcache.tools.command import compilers, folders, outputs
from kcache.tools.command.arguments import Command
from kcache.tools.command.facts import Facts
from kcache.tools.command.trace import Trace
from kcache.util import text

_DEBUG = r"-g(?!0$|no-|en|pu|z)[\w-]*|--?generate-line-info|-lineinfo|-G|--device-debug"
_HASH_IN_A_NAME = rb"(?:_GLOBAL__N_|_INTERNAL|__nv_static_\d+_)_([0-9a-f]{8})_"
_COMPUTED_INCLUDE = rb"(?m)(^\s*#\s*include\w*\s+|__has_include\w*\s*\(\s*)[A-Za-z_]"
_ONLY_INCLUDES = rb"(\s*#\s*include\s*<[^>\n]+>)*\s*"


class ShownPaths:
    """`own_texts` are the contents of the user's text files that the command has read."""

    def __init__(
        self, facts: Facts, command: Command, trace: Trace, own_texts: Sequence[bytes]
    ) -> None:
        self._facts, self._job, self._folders = facts, facts.job, facts.folders
        self._command, self._trace, self._own_texts = command, trace, own_texts

    def lookups(
        self, files: dict[str, bytes], messages: bytes, values: Sequence[str]
    ) -> list[Lookup]:
        """Return the facts that tie the result to its places. May add a path's hash to `files`.

        `values` are those of the variables that the command has read.
        """
        job, command, places, lookup = self._job, self._command, self._folders, self._facts.lookup
        shown = self._named_in_inputs(values)
        shown.update(*map(places.holding, self._trace.texts("f")))
        if self._trace.texts("F") or not self._can_adapt(files.get(outputs.DEPFILE, b"")):
            shown.update(places.paths)
        if compilers.is_nvcc(job.compiler.path):
            shown |= self._by_nvccs_hash(files)
        found = []
        is_temporary = job.context.file.startswith(f"{folders.temporary(self._facts.variables)}/")
        if command.emit == "header":
            # It holds every path. That of a header with no code of its own, as Inductor's, can come
            # out only in debug information and in a message's "included from".
            is_bare = all(re.fullmatch(_ONLY_INCLUDES, each) for each in self._own_texts)
            moving = places.holding(job.context.file) if is_temporary and is_bare else set()
            shown |= set(places.paths) - moving
            found += [] if moving else [lookup("directory")]
        elif not self._trace.has_word(_DEBUG):
            shown |= self._named_in_code(files[command.emit])
        elif not is_temporary:
            shown.update(places.paths)
            found.append(lookup("directory"))
        if os.fsencode(os.path.basename(command.output)) in messages:
            found.append(lookup("output"))
        return [*found, *(lookup("folder", places.numbered(path)) for path in shown)]

    def _named_in_inputs(self, values: Sequence[str]) -> set[str]:
        """Return the folders that a path may reach by another way than through a path option."""
        texts = [*self._own_texts, *map(text.encode, (*self._job.request.options, *values))]
        named = set[str]().union(*map(self._folders.named_in, texts))
        if any(re.search(_COMPUTED_INCLUDE, each) for each in self._own_texts):
            starts = {x: os.fsencode("/".join(x.split("/")[:2])) for x in self._folders.paths}
            named |= {path for path, start in starts.items() if any(start in x for x in texts)}
        return named

    def _named_in_code(self, code: bytes) -> set[str]:
        """Return the folders whose paths are in the code, also as an array of numbers in PTX."""
        arrays = [code, *map(os.fsencode, self._trace.texts("n"))]
        spelled = {x: b", ".join(b"%d" % n for n in os.fsencode(x)) for x in self._folders.paths}
        in_ptx = {path for path, numbers in spelled.items() if any(numbers in x for x in arrays)}
        return self._folders.named_in(code) | in_ptx

    def _can_adapt(self, depfile: bytes) -> bool:
        """Return whether `outputs.for_job` can lay out the depfile as the compiler would."""
        return compilers.is_nvcc(self._job.compiler.path) or outputs.wrapped(depfile) == depfile

    def _by_nvccs_hash(self, files: dict[str, bytes]) -> set[str]:
        """Return the folders that nvcc's own stages show. Add a hash that a hit can replace."""
        command, places, trace = self._command, self._folders, self._trace
        asks = any(re.search(rb"__builtin_FILE|source_location", x) for x in self._own_texts)
        if asks or len(command.sources) > 1 or trace.has_word("-+(gen-)?lto.*"):
            return set(places.paths)
        path_hash = outputs.path_hash(real := self._facts.real(self._job.context.file))
        if command.emit in ("cubin", "ptx"):
            files[outputs.PATH_HASH] = path_hash
            is_shown = set(re.findall(_HASH_IN_A_NAME, files[command.emit])) - {path_hash}
            return places.holding(real) if is_shown else set()
        # The hash is let pass in the names of private variables, since any use of libcu++ has some.
        has_device_code = any(stage.name == "cicc" for stage in trace.stages)
        is_private = trace.texts("h") == [".module_id"] and not trace.has_word("--device-c")
        return places.holding(real) if has_device_code and not is_private else set()
