"""Turn a command's trace and outputs into what its entry holds."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator

from kcache.model import entryfile
from kcache.model.entry import Copy, Header, Includes, Lookup
from kcache.model.request import Job, content_digest
from kcache.tools import clock, variables
from kcache.tools.base import ToolOutput
from kcache.tools.command import compilers, facts, folders, outputs, recordable
from kcache.tools.command.arguments import Command
from kcache.tools.command.facts import Facts
from kcache.tools.command.trace import Trace
from kcache.util import text
from kcache.util.errors import Cause, Uncacheable

_MOST_COPIED_BYTES = 8 << 20
_MOST_OUTPUT_BYTES = entryfile.MAX_BYTES - 2 * _MOST_COPIED_BYTES
_MOST_SEARCHED_BYTES = 4 << 20  # for the paths that a file names

_TEMPORARY = re.compile(r"/(tmpxft_[0-9a-f]{8}_|cc\w{6}\.(s|o|res|cdtor|ld|le)\b)[^/]*$")
_NOT_FILES = ("/proc/", "/sys/", "/dev/")
# These matter only to a command that prints something, and the last two only on a terminal.
_FOR_MESSAGES = {recordable.STREAMS, "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "LC_MESSAGES"}
_FOR_MESSAGES |= {"COLUMNS", "GCC_COLORS", "GCC_URLS", "TERM_URLS", "NOCOLOR"}
_FOR_A_TERMINAL = ("TERM", "COLORTERM")
_DEBUG = r"-g(?!0$|no-|en|pu|z)[\w-]*|--?generate-line-info|-lineinfo|-G|--device-debug"
_HASH_IN_A_NAME = rb"(?:_GLOBAL__N_|_INTERNAL|__nv_static_\d+_)_([0-9a-f]{8})_"
_COMPUTED_INCLUDE = rb"(?m)(^\s*#\s*include\w*\s+|__has_include\w*\s*\(\s*)[A-Za-z_]"


class Derivation:
    """The inputs of one run of a command, which has ended well. Raises Uncacheable.

    `scratch` is the folder of the tracer's overlay, if there was one.
    """

    def __init__(self, job: Job, command: Command, trace: Trace, scratch: str = "") -> None:
        self._job, self._command, self._trace = job, command, trace
        self._scratch, self._overlay = scratch, scratch and f"{scratch}/root"
        self._facts = Facts(job)
        self._folders, self._absolute = self._facts.folders, self._facts.absolute
        self._written = {os.path.normpath(self._absolute(path)) for path in trace.texts("w")}
        self._written_names = set(map(os.path.basename, self._written))
        self._installed = folders.installed(job.compiler.path)
        names = ("TMPDIR", "TMP", "TEMP", "PWD", "OLDPWD")
        places = [self._facts.variables.get(name, "").rstrip("/") for name in names]
        self._temporary_folder = folders.temporary(self._facts.variables)
        self._incidental = {*places, "/tmp", "/var/tmp", ".", job.context.cwd}
        self._headers: list[Header] = []
        self._copies: dict[int, Copy] = {}
        self._own_texts: list[bytes] = []

    def output(self, stdout: bytes, stderr: bytes) -> ToolOutput:
        try:
            files = self._files()
            lookups = [*self._reads(), *self._probes(), *self._programs()]
        except OSError as error:
            problem = f"one of its files can't be read again: {error.strerror}"
            raise Uncacheable(Cause.CHANGED, problem) from None
        lookups += self._variables(has_printed=bool(stdout or stderr))
        lookups += self._places(files, stdout + stderr, lookups)
        includes = Includes(tuple(self._headers), tuple(sorted(set(lookups))))
        printed = text.decode(stdout), text.decode(stderr)
        return ToolOutput(files, includes, self._copies, stdout=printed[0], stderr=printed[1])

    def _files(self) -> dict[str, bytes]:
        """Return the outputs, after checking that the command has left no others."""
        command = self._command
        named = {command.emit: command.output, outputs.DEPFILE: command.depfile}
        paths = {k: os.path.normpath(self._absolute(v)) for k, v in named.items() if v}
        left = {x for x in self._written - {"/dev/null"} if os.path.lexists(self._overlay + x)}
        if others := left ^ set(paths.values()):
            verb = "also writes" if min(others) in left else "does not write"
            raise Uncacheable(Cause.OUTPUT, f"the command {verb} {min(others)}")
        if any(os.path.getsize(self._overlay + x) > _MOST_OUTPUT_BYTES for x in paths.values()):
            raise Uncacheable(Cause.OUTPUT, "its output is too large for an entry")
        return {
            kind: text.read_regular(
                self._overlay + self._absolute(named[kind]), _MOST_OUTPUT_BYTES
            )[0]
            for kind in paths
        }

    def _is_input(self, stage: str, path: str) -> bool:
        """Return False for the command's own files, and for what a stage asks of the system."""
        if path.startswith(_NOT_FILES) and not path.startswith("/dev/shm/"):
            if stage in "ca" and path != "/dev/null" and os.path.exists(path):
                raise Uncacheable(Cause.HEADER_NAME, f"it reads {path}")
            return False
        if "\n" in path:
            raise Uncacheable(Cause.HEADER_NAME, "a file's name has a line break in it")
        if path in self._incidental or _TEMPORARY.search(path):
            return False
        if self._scratch and path.startswith(self._scratch):
            return False
        is_alike = path.rpartition("/")[2] in self._written_names  # which is quicker to tell
        return not (is_alike and os.path.normpath(self._absolute(path)) in self._written)

    def _reads(self) -> Iterator[Lookup]:
        """Hash the files that were read, and yield the facts about them other than `Header`s."""
        statuses, stages = defaultdict(set), defaultdict(set)
        for stage, path, status in self._trace.parts("r"):
            if self._is_input(stage, path):
                statuses[path].add(status)
                stages[path].add(stage)
        alike = defaultdict(list)
        for written in sorted(statuses):
            path, name = self._absolute(written), self._folders.numbered(written)
            is_own = not self._installed.match(os.path.normpath(path))
            if not is_own and stages[written] == {"l"} and re.search(r"\.so(\.|$)", written):
                yield self._facts.lookup("program", name)
                continue
            number, digest = len(self._headers), self._digest(path, is_own, statuses[written])
            self._headers.append(Header(name, digest, is_own, number, number))
            alike[digest].append(self._headers[-1])
        for same in alike.values():
            if len(same) > 1 and any(each.own for each in same):
                paths = [self._absolute(self._folders.actual(each.name)) for each in same]
                if len(set(map(self._facts.real, paths))) > 1 and self._has_pragma_once(paths[0]):
                    yield self._facts.lookup("times", "\0".join(each.name for each in same))

    def _has_pragma_once(self, path: str) -> bool:
        return bool(re.search(rb"\bonce\b|#\s*import\b", self._content(path)))

    def _content(self, path: str) -> bytes:
        if (generated := self._facts.generated(path)) is not None:
            return text.encode(generated)
        return text.read_regular(path, _MOST_SEARCHED_BYTES, start_only=True)[0]

    def _digest(self, path: str, is_own: bool, statuses: set[str]) -> str:
        """Return the digest of a file as the command read it, and keep a copy of the user's."""
        content = self._content(path) if is_own else b""
        if self._facts.generated(path) is not None:
            digest = content_digest(content)
        else:
            digest, now = facts.hashed(path, is_own)
            # A source that was written just before its compile has no status, but a known text.
            if path == self._job.context.file and self._is_the_requested_source(content):
                statuses = statuses - {""}
            if not now or statuses - {facts.signature(now)}:
                raise Uncacheable(Cause.CHANGED, f"{path} changed while it was being compiled")
        if is_own and b"\0" not in content:
            self._own_texts.append(content)
            is_whole = content_digest(content) == digest
            if is_whole and sum(map(len, self._own_texts)) < _MOST_COPIED_BYTES:
                self._copies[len(self._headers)] = Copy(path, text.decode(content))
        return digest

    def _is_the_requested_source(self, content: bytes) -> bool:
        return text.decode(content) == self._job.request.source

    def _probes(self) -> Iterator[Lookup]:
        """Yield the facts about the paths that were looked at, but not read."""
        numbered, lookup, is_input = self._folders.numbered, self._facts.lookup, self._is_input
        absent = defaultdict(set)
        for stage, path, _ in self._trace.parts("-"):
            if is_input(stage, path := path.rstrip("/")):
                folder, slash, name = numbered(path).rpartition("/")
                if name[:1] == "%" and not slash:
                    yield lookup("type", name, "")
                else:
                    absent[folder or slash or "."].add(name)
        yield from (lookup("absent", k, "/".join(sorted(names))) for k, names in absent.items())
        read, resolved = {each.name for each in self._headers}, {self._command.sources[0]: ""}
        for stage, path, _ in self._trace.parts("+"):
            if numbered(path) not in read and is_input(stage, path):
                yield (found := lookup("type", numbered(path)))
                if found.spelling.endswith("\nfolder"):  # gcc searches a folder only once
                    resolved[path] = ""
        listed = (path for stage, path, _ in self._trace.parts("d") if is_input(stage, path))
        yield from (lookup("listing", numbered(path)) for path in listed)
        resolved |= {
            path: real
            for x, path, real in self._trace.parts("l")
            if path != real and is_input(x, path)
        }
        links = {self._link(path, real) for path, real in resolved.items()}
        yield from (lookup("link", numbered(path)) for path in links if path)

    def _link(self, written: str, seen: str) -> str:
        """Return the path whose `link` fact says where `written` leads, or "" if none is needed."""
        path, real = self._absolute(written), self._facts.real
        if seen not in ("", real(path)):
            raise Uncacheable(Cause.CHANGED, f"{path} changed while it was being compiled")
        if written == self._command.sources[0]:
            return written
        if real(path) == written.rstrip("/"):
            return ""
        folder, name = os.path.split(written)
        is_plain = real(path) == f"{real(self._absolute(folder))}/{name}"
        return folder or "." if is_plain and seen else written

    def _programs(self) -> Iterator[Lookup]:
        numbered, lookup, own = self._folders.numbered, self._facts.lookup, self._job.compiler.path
        yield lookup("compiler")
        yield from (lookup("program", numbered(path)) for path in self._trace.texts("b"))
        for path, name, words in self._trace.stages[1:]:
            yield lookup("program", numbered(path))
            is_beside = os.path.dirname(path) == os.path.dirname(own) and compilers.is_nvcc(own)
            if "/" not in words[0] and not is_beside and self._facts.search(words[0]):
                yield lookup("search", words[0])
            if name == "ccache":  # which searches PATH in its own way
                yield lookup("variable", "PATH")
            if name.endswith("_query"):
                yield lookup("machine", name)
        if self._trace.has_word("-m(arch|cpu|tune)=native"):
            yield lookup("machine", "gcc")

    def _variables(self, has_printed: bool) -> Iterator[Lookup]:
        read, given = self._trace.parts("v"), self._facts.variables
        if ("c", clock.VARIABLE, "") in read and clock.VARIABLE not in given:
            problem = f"it uses __DATE__ or __TIME__, and {clock.VARIABLE} is not set"
            raise Uncacheable(Cause.VARIABLE, problem)
        names = {
            name
            for stage, name, _ in read
            if not (variables.is_harmless(name) or name in _FOR_MESSAGES or name.startswith("LC_"))
            or (stage, name) == ("l", "LD_LIBRARY_PATH")
        }
        if has_printed:
            names.update(_FOR_MESSAGES)
            names.update(_FOR_A_TERMINAL if "terminal" in given[recordable.STREAMS] else ())
        return (self._facts.lookup("variable", name) for name in names)

    def _places(
        self, files: dict[str, bytes], messages: bytes, lookups: list[Lookup]
    ) -> list[Lookup]:
        """Return the facts that tie the result to where it was built. May add to `files`."""
        job, command, places = self._job, self._command, self._folders
        code, lookup = files[command.emit], self._facts.lookup
        # A folder that anything but a path option names is not reached through that option.
        values = [each.spelling for each in lookups if each.kind == "variable"]
        texts = [*self._own_texts, *map(text.encode, (*job.request.options, *values))]
        shown = set[str]().union(*map(places.named_in, texts))
        if any(re.search(_COMPUTED_INCLUDE, each) for each in self._own_texts):
            starts = {path: os.fsencode("/".join(path.split("/")[:2])) for path in places.paths}
            shown |= {path for path, start in starts.items() if any(start in x for x in texts)}
        shown.update(*map(places.holding, self._trace.texts("f")))
        if self._trace.texts("F") or not self._can_adapt(files):
            shown.update(places.paths)
        if compilers.is_nvcc(job.compiler.path):
            shown |= self._shown_by_nvcc(files)
        found = []
        if not (command.emit == "header" or self._trace.has_word(_DEBUG)):
            shown |= places.named_in(code)
        elif not job.context.file.startswith(f"{self._temporary_folder}/"):
            shown.update(places.paths)
            found.append(lookup("directory"))
        if os.fsencode(os.path.basename(command.output)) in messages:
            found.append(lookup("output"))
        return [*found, *(lookup("folder", places.numbered(path)) for path in shown)]

    def _can_adapt(self, files: dict[str, bytes]) -> bool:
        """Return whether the depfile, if any, is one that `outputs.for_job` can lay out again."""
        depfile = files.get(outputs.DEPFILE, b"")
        return compilers.is_nvcc(self._job.compiler.path) or outputs.wrapped(depfile) == depfile

    def _shown_by_nvcc(self, files: dict[str, bytes]) -> set[str]:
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
        is_known = trace.texts("h") == [".module_id"] or "cicc" not in (
            x.name for x in trace.stages
        )
        return set() if is_known and not trace.has_word("--device-c") else places.holding(real)
