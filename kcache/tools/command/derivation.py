"""Turn a command's trace and outputs into what its entry holds."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator

from kcache.model import entryfile
from kcache.model.entry import Copy, Header, Includes, Lookup
from kcache.model.request import Job, content_digest
from kcache.tools import clock, variables
from kcache.tools.command import compilers, facts, folders, outputs, recordable
from kcache.tools.command.arguments import Command
from kcache.tools.command.facts import Facts
from kcache.tools.command.shown_paths import ShownPaths
from kcache.tools.command.trace import Trace
from kcache.tools.running import ToolOutput
from kcache.util import text
from kcache.util.errors import Cause, Uncacheable

_MOST_COPIED_BYTES = 8 << 20
_MOST_OUTPUT_BYTES = entryfile.MAX_BYTES - 2 * _MOST_COPIED_BYTES
_MOST_SEARCHED_BYTES = 4 << 20  # for the paths that a file names

_OF_NVCC = re.compile(r"/tmpxft_[0-9a-f]{8}_[^/]*$")  # its temporary files, which it probes for
_OF_THE_SYSTEM = re.compile(r"/(proc|sys|dev(?!/shm/))/")
_DESCRIPTOR = re.compile(r"/dev/(fd/|std|tty|pts/)|/proc/[^/]+/fd/")
# These matter only to a command that prints something, and the last two only on a terminal.
_FOR_MESSAGES = {recordable.STREAMS, "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "LC_MESSAGES"}
_FOR_MESSAGES |= {"COLUMNS", "GCC_COLORS", "GCC_URLS", "TERM_URLS", "NOCOLOR"}
_FOR_A_TERMINAL = ("TERM", "COLORTERM")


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
        values = [each.spelling for each in lookups if each.kind == "variable"]
        shown = ShownPaths(self._facts, self._command, self._trace, self._own_texts)
        lookups += shown.lookups(files, stdout + stderr, values)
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
        written = {kind: self._overlay + self._absolute(named[kind]) for kind in paths}
        return {kind: text.read_regular(x, _MOST_OUTPUT_BYTES)[0] for kind, x in written.items()}

    def _is_input(self, path: str) -> bool:
        """Return False for the command's own files, and for what a stage asks of the system."""
        if _OF_THE_SYSTEM.match(path):
            return False
        if "\n" in path:
            raise Uncacheable(Cause.HEADER_NAME, "a file's name has a line break in it")
        if path in self._incidental or (_OF_NVCC.search(path) and not os.path.exists(path)):
            return False
        if self._scratch and path.startswith(self._scratch):
            return False
        is_alike = path.rpartition("/")[2] in self._written_names  # which is quicker to tell
        return not (is_alike and os.path.normpath(self._absolute(path)) in self._written)

    def _reads(self) -> Iterator[Lookup]:
        """Hash the files that were read, and yield the facts about them other than `Header`s."""
        statuses, stages = defaultdict(set), defaultdict(set)
        for stage, path, status in self._trace.parts("r"):
            is_code = stage != "o" and _OF_THE_SYSTEM.match(path) and path != "/dev/null"
            if is_code or _DESCRIPTOR.match(path):
                raise Uncacheable(Cause.HEADER_NAME, f"it reads {path}, which is not a file")
            if self._is_input(path):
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
        for path in (each.rstrip("/") for each in self._trace.texts("-")):
            if is_input(path):
                folder, slash, name = numbered(path).rpartition("/")
                if name[:1] == "%" and not slash:
                    yield lookup("type", name, "")
                else:
                    absent[folder or slash or "."].add(name)
        yield from (lookup("absent", k, "/".join(sorted(names))) for k, names in absent.items())
        read, resolved = {each.name for each in self._headers}, {self._command.sources[0]: ""}
        for path in self._trace.texts("+"):
            if numbered(path) not in read and is_input(path):
                yield (found := lookup("type", numbered(path)))
                if found.spelling.endswith("\nfolder"):  # gcc searches a folder only once
                    resolved[path] = ""
        listed = filter(is_input, self._trace.texts("d"))
        yield from (lookup("listing", numbered(path)) for path in listed)
        resolved |= {
            path: real
            for _, path, real in self._trace.parts("l")
            if path != real and is_input(path)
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
            # collect2 searches PATH for the linker by itself, and starts it by its whole path.
            found = self._facts.search(called := os.path.basename(words[0]))
            if found and not is_beside and ("/" not in words[0] or os.path.samefile(found, path)):
                yield lookup("search", called)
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
