"""The facts about a machine that a command's result depends on, and their values for a job.

An entry has a `Header` for each file that the command has read. Each other fact is a `Lookup`,
whose spelling is a subject, a line feed and the value that it had. Paths are numbered (folders.py).

    absent      a folder; the value lists the names that were not found in it
    type        a path that was only probed: "file" or "folder"
    link        a path; what it leads to, and whether that is shorter, since gcc then prefers it
    listing     a folder that was listed
    times       copies of one header; which have the same time, since `#pragma once` joins those
    program     a stage or an installed shared library; its fingerprint
    search      a stage's name; where PATH leads
    compiler    where the compiler itself is
    variable    an environment variable; "=" and its value, or nothing if it is not set
    machine     a program that finds `-march=native` or `-arch=native`; a digest of its answer
    folder      a numbered folder that the result shows, and where it was
    directory   the working directory, if debug information shows it
    output      the output's path, if the result shows it
"""

import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache

from kcache.model.entry import ABSENT, SOURCE, Entry, Includes, Lookup
from kcache.model.reasons import Change, Reason
from kcache.model.request import Job, content_digest
from kcache.tools import library_identity
from kcache.tools.command.folders import Folders
from kcache.util import caller, text
from kcache.util.diffs import unified
from kcache.util.stat_cache import StatCache, Statuses, settled_time

_MOST_DIGESTS = 200_000
_WORTH_A_RECORD = 100  # installed files; fewer are hashed as soon as a record is read
_LARGE_BYTES = 4 << 20
_FOR_THE_CALLER = ("variable", "search", "machine", "directory", "output")

_digests: dict[tuple[object, ...], str] = {}  # by the file's status


def signature(status: os.stat_result) -> str:
    """Return a file's status as the tracer notes it."""
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"


def _sha256(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < _LARGE_BYTES:
            return content_digest(file.readall())
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def hashed(path: str, is_own: bool, is_program: bool = False) -> tuple[str, os.stat_result | None]:
    """Return a regular file's digest, and its status after that was taken; or else ("", None).

    Only the user's small files are read each time, since their file system may show old times.
    """
    with suppress(OSError, ValueError):
        settled, before = settled_time(), os.stat(path)
        key = (before.st_dev, before.st_ino, before.st_size, before.st_ctime_ns, is_program)
        is_kept = not is_own or before.st_size > _LARGE_BYTES
        if is_kept and key in _digests:
            return _digests[key], before
        if stat.S_ISREG(before.st_mode):
            digest = library_identity.fingerprint(path) if is_program else _sha256(path)
            after = os.stat(path)
            if is_kept and after.st_ctime_ns == before.st_ctime_ns < settled:
                if len(_digests) > _MOST_DIGESTS:
                    _digests.clear()
                _digests[key] = digest
            return digest, after
    return "", None


@lru_cache(8)
def _machine(program: str, _signature: object, variables: tuple[tuple[str, str], ...]) -> str:
    """Return a digest of what gcc makes of `-march=native`, or of the GPUs that nvcc would find."""
    import subprocess  # which most hits do without

    is_gcc = not program.endswith("_query")
    command = (
        [program, "-march=native", "-mtune=native", "-###", "-E", "-"] if is_gcc else [program]
    )
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            command, capture_output=True, stdin=subprocess.DEVNULL, env=dict(variables), timeout=20
        )
        options = (
            re.findall(rb'\s"?(-m\S+|\S+-cache-\S+)', done.stderr) if is_gcc else [done.stdout]
        )
        return content_digest(b" ".join(options))[:16]
    return ""


def listed(includes: Includes) -> list[tuple[str, str, str]]:
    """Return the kind, the subject and the value of each of an entry's facts."""
    return [(each.kind, *each.spelling.partition("\n")[::2]) for each in includes.lookups]


class Facts:
    """Finds the values of facts for one job. Its `generated` files cover those on disk."""

    def __init__(self, job: Job) -> None:
        self.job, self.folders, self.cwd = job, Folders(job.context.search), job.context.cwd
        self.variables = job.environment or {}
        self._generated_folders = {
            path[:end] for path in job.generated for end, x in enumerate(path) if x == "/" and end
        }
        self.real = cache(self._real)

    def absolute(self, path: str) -> str:
        return path if path[:1] == "/" else f"{self.cwd.rstrip('/')}/{path}"

    def generated(self, path: str) -> str | None:
        """Return the text of a file that the job brings, or None."""
        return self.job.generated.get(os.path.normpath(path)) if self.job.generated else None

    def digest(self, path: str, is_own: bool) -> str:
        if is_own and (content := self.generated(path)) is not None:
            return content_digest(text.encode(content))
        return hashed(path, is_own)[0]

    def type_of(self, path: str) -> str:
        """Return "file" or "folder" for what is at an absolute path, or "" if nothing is."""
        if self.job.generated and os.path.normpath(path) in self._generated_folders:
            return "folder"
        if self.generated(path) is not None:
            return "file"
        return ("folder" if os.path.isdir(path) else "file") if os.access(path, os.F_OK) else ""

    def _real(self, path: str) -> str:
        """Like `os.path.realpath`, but each folder is looked at only once."""
        parent, name = os.path.split(path)
        if parent == path:
            return "/"
        joined = os.path.normpath(os.path.join(self.real(parent), name))
        is_generated = joined in self._generated_folders or joined in self.job.generated
        return os.path.realpath(joined) if os.path.islink(joined) and not is_generated else joined

    def value(self, kind: str, subject: str) -> str | None:
        """Return a fact's value, or None if its kind is from a later release."""
        written = self.folders.actual(subject)
        path = self.absolute(written)
        match kind:
            case "type":
                return self.type_of(path)
            case "link":
                real = self.real(path)
                return self.folders.numbered(real) + " <" * (len(real) < len(written))
            case "listing":
                with suppress(OSError):
                    return "/".join(sorted(os.listdir(path)))
                return ""
            case "times":
                times = [self._time(self.folders.actual(each)) for each in subject.split("\0")]
                return " ".join(str(times.index(each)) for each in times)
            case "program":
                return hashed(path, is_own=False, is_program=True)[0]
            case "search":
                return self.folders.numbered(self.search(subject))
            case "compiler":
                return self.folders.numbered(self.job.compiler.path)
            case "variable":
                return f"={self.variables[subject]}" if subject in self.variables else ""
            case "machine":
                return self._machine(path)
            case "folder":
                return written
            case "directory":
                named = self.variables.get("PWD", "")  # which gcc prefers, if it is the same folder
                return named if named[:1] == "/" and self.real(named) == self.cwd else self.cwd
            case "output":
                return self.folders.numbered(self.job.context.output)
        return None

    def search(self, name: str) -> str:
        """Return the program that the job's PATH has under this name, or ""."""
        folders = self.variables.get("PATH", os.defpath).split(":")
        paths = (f"{self.absolute(folder).rstrip('/')}/{name}" for folder in folders)
        return next((x for x in paths if os.access(x, os.X_OK) and not os.path.isdir(x)), "")

    def _time(self, path: str) -> int:
        with suppress(OSError):
            return int(os.stat(self.absolute(path)).st_mtime)
        return 0

    def _machine(self, program: str) -> str:
        """Ask the compiler itself, or the program beside it, and never one that an entry names."""
        own = self.job.compiler.path
        program = (
            f"{os.path.dirname(own)}/__nvcc_device_query" if program.endswith("_query") else own
        )
        program = self.search("gcc") if program.endswith("nvcc") else program
        wanted = (x for x in self.variables.items() if x[0].startswith(("CUDA_", "LD_LIBRARY")))
        return _machine(program, library_identity.signature(program), tuple(wanted))

    def lookup(self, kind: str, subject: str = "", value: str | None = None) -> Lookup:
        """Return a fact as an entry holds it, by default with its present value."""
        value = self.value(kind, subject) if value is None else value
        return Lookup(kind, SOURCE, f"{subject}\n{value}", ABSENT)

    def changes(
        self, entry: Entry, diffs: bool, stat_cache: StatCache | None = None
    ) -> Iterator[Change]:
        """Yield each way in which the entry's facts and files differ from the job's.

        If the job has no `environment`, what only a call of the command can tell is skipped.
        """
        _, includes, copies = entry.inputs
        facts = listed(includes)
        for kind, subject, then in facts:
            is_skipped = kind == "absent" or (
                kind in _FOR_THE_CALLER and self.job.environment is None
            )
            if not is_skipped and (now := self.value(kind, subject)) != then:
                yield self._change(kind, subject, then, now)
        paths = [self.absolute(self.folders.actual(header.name)) for header in includes.headers]
        installed = [x for x, header in zip(paths, includes.headers, strict=True) if not header.own]
        key = ["command", entry.includes_digest, content_digest(os.fsencode("\0".join(installed)))]
        known, statuses = set(), None  # the files that are known to match, and those to record
        if stat_cache and len(installed) >= _WORTH_A_RECORD:
            if kept := stat_cache.get(key):
                known = set(kept[0].files)
            else:
                statuses = Statuses.of(installed)
        for number, (path, header) in enumerate(zip(paths, includes.headers, strict=True)):
            if path not in known and (digest := self.digest(path, header.own)) != header.digest:
                copy, statuses = copies.get(number) if diffs and digest else None, None
                yield self._file_change(path, bool(digest), copy and copy.text)
        if stat_cache and statuses and len(statuses.files) >= _WORTH_A_RECORD:
            stat_cache.put(key, statuses)
        for _, folder, names in (fact for fact in facts if fact[0] == "absent"):
            for path in self._present(self.absolute(self.folders.actual(folder)), names.split("/")):
                yield Change(Reason.HEADER, _shown(path), "is new, where nothing was found before")

    def _present(self, folder: str, names: list[str]) -> Iterable[str]:
        """Return the paths of those names that are in a folder, with as few calls as will do."""
        paths = (f"{folder}/{name}" for name in names)
        if self._generated_folders and os.path.normpath(folder) in self._generated_folders:
            return filter(self.type_of, paths)
        return (x for x in paths if os.access(x, os.F_OK)) if os.access(folder, os.F_OK) else ()

    def _file_change(self, path: str, exists: bool, old: str | None) -> Change:
        is_source = os.path.normpath(path) == os.path.normpath(self.job.context.file)
        kind, diff = Reason.SOURCE if is_source else Reason.HEADER, ""
        if old is not None:
            with suppress(OSError):
                new = self.generated(path) or text.decode(text.read_regular(path)[0])
                diff = unified(_shown(path), old, new)
        return Change(kind, _shown(path), "changed" if exists else "is no longer found", diff)

    def _change(self, kind: str, subject: str, then: str, now: str | None) -> Change:
        path, before = _shown(self.folders.actual(subject)), self.folders.actual(then)
        match kind:
            case "variable":
                was = f"was {then[1:]}" if then else "was not set"
                return Change(Reason.OPTION, f"variable {subject}{now}", was)
            case "machine":
                return Change(Reason.TARGET, "native", "is another machine")
            case "program":
                return Change(Reason.COMPILER, path, "changed")
            case "search" | "compiler":
                here = self.folders.actual(now or "") or f"{subject}, which is not on PATH,"
                return Change(Reason.COMPILER, here, f"was {before}")
            case "folder" | "directory" | "output":
                here = self.folders.actual(now or "")
                return Change(Reason.PATH, here, f"was {before}, and the result shows that")
        return Change(Reason.HEADER, path.partition("\0")[0], "moved, or is linked differently")


def _shown(path: str) -> str:
    return caller.display_path(os.path.normpath(path))
