"""Turn the jobs that a program requests into records, and append them to a recording."""

import binascii
import json
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import IO

from kcache import tools
from kcache.inputs import source_versions
from kcache.inputs.recording import commands, jsonl, portable, schema
from kcache.inputs.recording.schema import NOTES, Record
from kcache.model import targets
from kcache.model.client import FindProfile, Profile, Registry
from kcache.model.reasons import Verdict
from kcache.model.request import (
    COMMAND,
    DEFAULT_TOOL,
    FOLDER,
    NO_FOLDER,
    TRITON,
    IncludeContext,
    Job,
    SourceVersion,
)
from kcache.util.errors import Cause, Uncacheable
from kcache.util.logs import Warnings

# Shorter compiles are estimated well enough, and their times would only make recordings differ.
_SLOW_SECONDS = 3


def why_unrecordable(job: Job) -> str:
    """Return why the job can't be recorded, or "" if it can."""
    options = job.request.options if job.compiler.tool else ()  # or it is recorded by its key
    if risky := [option for option in options if not tools.of(job).is_recordable(option)]:
        return f"a recording may not pass {risky[0]}"
    return next(filter(None, (why_unrecordable(part.job) for part in job.parts)), "")


class RecordWriter:
    """Converts jobs to records, with paths relative to the folder `home` or to a Python package.

    Other paths are left out, and `warn` is told of those that a build may need. They stay absolute
    instead if `warn` is None, or if the binary embeds them, as under -G and -lineinfo.
    """

    def __init__(self, find: FindProfile, home: str, warn: Callable[[str], object] | None) -> None:
        self._find = find
        self._home = home
        self._warn = warn

    def record(self, job: Job, verdict: Verdict, key: str = "") -> Record:
        """Return a job's record. If no tool can build the job, it names the entry's `key`."""
        request, context = job.request, job.context
        if not job.compiler.tool:
            return schema.without_empty_fields(
                name=job.name,
                client=context.client,
                kind=request.emit,
                made_for=request.arch,
                artifact=f"{request.digest}/{key}",
                program=request.framework == FOLDER and job.details.get("command"),
                release=job.compiler.identity.partition(" ")[2],
                hashes=self._warn and self._hashes(context.versions),
            )
        if job.compiler.tool == COMMAND:
            return commands.record(job, self._home)
        profile = self._find(job.compiler.tool, context.library)
        if self._warn:
            _warn_of_paths(job, self._warn)
        has_defaults, folders = _folders(job, profile)
        place = partial(self._portable, is_input=bool(request.paths), defaults=profile.folders)
        # Under the C library, the path in a `#line` affects the result, so it is recorded as is.
        is_line_path = context.line.startswith("/") and not context.is_native
        versions = (version for version in context.versions if version not in profile.versions)
        parts = {name: self._part(part, output) for name, part, output in job.parts}
        binaries = ((name, data) for name, data in request.binaries if name not in parts)
        record = schema.without_empty_fields(
            name=job.name,
            tool=job.compiler.tool != DEFAULT_TOOL and job.compiler.tool,
            client=context.is_native and context.client,
            library=context.library,
            options=list(request.options),
            emit=request.emit if request.emit != "cubin" else "",
            arch=targets.fixed_target(request.arch),
            made_for=job.compiler.tool == TRITON and request.arch,
            name_expressions=list(request.name_expressions),
            cupy_headers=has_defaults,
            include=[*filter(None, (f if profile.is_in_toolkit(f) else place(f) for f in folders))],
            file=context.file and place(context.file),
            program=self._program(job),
            cwd=context.cwd and place(context.cwd, is_wanted=False),
            spelled_from=request.paths and context.spelled_from and place(context.spelled_from),
            line=is_line_path and place(context.line),
            line_name=not is_line_path and context.line,
            spelled=self._spelled(job),
            headers=dict(request.headers),
            parts=parts,
            binaries={k: binascii.b2a_base64(v, newline=False).decode() for k, v in binaries},
            release=bool(context.library) and "/" not in context.library and job.compiler.name,
            verdict=verdict is not Verdict.COMPILED and verdict,
            packages={v.name: v.version for v in versions if v.kind == "package"},
            hashes=self._hashes(context.versions),
            files=[self._file(path) for path in context.files],
        )
        return record | {"source": request.source}

    def _part(self, job: Job, output: str) -> Record:
        """Return the record of a job that makes a link's input, to be nested in the link's record.

        `output` is the kind of output to link, or "" for the main one. The record is nested, since
        a journal may hold the link and no separate record of its inputs.
        """
        record = schema.without(self.record(job, Verdict.COMPILED), "name", *NOTES)
        return record | schema.without_empty_fields(output=output)

    def _spelled(self, job: Job) -> dict[str, str]:
        """Map each relative path, as the program wrote it, to the path to record for it, if any."""
        relative = (pair for pair in job.context.spellings if not pair[1].startswith("/"))
        places = {given: self._portable(path, False, is_wanted=False) for path, given in relative}
        return {given: place for given, place in places.items() if place}

    def _program(self, job: Job) -> str:
        """Return the record's `program` field: the caller's name for a source string, or "".

        A name with no real folder is kept only for debug or relocatable code, whose binary it
        affects. A path with no portable form becomes its base name for a call through the C
        library, and "" otherwise.
        """
        name = job.context.name
        if name.startswith(f"{NO_FOLDER}/"):
            matters = job.request.paths or tools.of(job).needs_linking(job.request)
            return os.path.basename(name) if matters else ""
        place = name and self._portable(name, bool(job.request.paths), is_wanted=False)
        return place or (os.path.basename(name) if job.context.is_native else "")

    def _portable(
        self, path: str, is_input: bool, is_wanted: bool = True, defaults: tuple[str, ...] = ()
    ) -> str | None:
        """Return a path's portable form. If it has none: None, or the path if `warn` is None.

        `is_input` says that the binary embeds the path, which then stays absolute unless its
        portable form decodes to the same text here. Returning None gives a warning, unless
        `is_wanted` is false or the path is among `defaults`, the client's default include folders.
        """
        encoded = portable.encode(path, self._home)
        if is_input and not (encoded and portable.decode(encoded, self._home) == path):
            return path
        if encoded or not self._warn:
            return encoded or path
        if is_wanted and path not in defaults:
            self._warn(
                f"{path} is left out of the recording, being neither beside it nor in a package;"
                " if headers are there, give `kcache warm` their folder with -I"
            )
        return None

    def _file(self, path: str) -> str:
        """Return the portable form of a path in Triton's IR, or else the file's name alone."""
        place = path.startswith("/") and self._portable(path, is_input=False, is_wanted=False)
        return place or os.path.basename(path)

    def _hashes(self, versions: Iterable[SourceVersion]) -> dict[str, str]:
        """Return the record's `hashes` field for the files among `versions`."""
        files = (dependency for dependency in versions if dependency.kind == "file")
        places = {self._portable(s.path, is_input=False, is_wanted=False): s for s in files}
        if self._warn and (untracked := places.get(None)):
            outside = "it is neither beside the recording nor in a package"
            self._warn(f"`warm --check` won't notice an edit of {untracked.path}, since {outside}")
        return {place: dependency.version for place, dependency in places.items() if place}


def _folders(job: Job, profile: Profile) -> tuple[bool, tuple[str, ...]]:
    """Return whether `warm` should add the client's default include folders, and the other folders.

    If the binary embeds the search path (-G, -lineinfo) and adding the defaults would not reproduce
    it, return False and the whole search path, with any default folders that are in it.
    """
    context = job.context
    inner = context.search[len(profile.before) : len(context.search) - len(profile.after)]
    if context.toolkit and context.search == (*profile.before, *inner, *profile.after):
        return True, inner
    if job.request.paths:  # a debug build, whose binary embeds the exact list
        return False, context.search
    return bool(context.toolkit), context.own_folders


def _warn_of_paths(job: Job, warn: Callable[[str], object]) -> None:
    for option in job.request.options:
        if option.startswith("--pre-include=/"):
            warn(f"the recording holds an absolute path in {option}; use -I and a name")
    if job.request.paths:
        warn("paths are inputs under -G and -lineinfo, so warm where the program will run")


class Recorder:
    """Appends a program's requests to a recording that `jsonl.compact` has prepared."""

    def __init__(
        self, path: str, clients: Registry, files_of: Callable[[str], Iterable[str]]
    ) -> None:
        """`files_of` returns the paths of the files that the program read a source from."""
        self._path = path
        self._clients = clients
        self._jobs: set[tuple[str, IncludeContext, Verdict, str]] = set()
        self._writer = RecordWriter(clients.profile, os.path.dirname(path), Warnings().once)
        self._files_of = files_of
        self._recorded: set[str] = set()
        self._previous = schema.START  # the `after` for this process's next kernel
        self._last_read = (0, b"")  # the offset and the text of the last line read

    def add(self, job: Job, verdict: Verdict, seconds: float, key: str) -> None:
        """Append the job's record, unless the recording has it. Its compile took `seconds`.

        Raise Uncacheable if the job has an option that a recording may not pass to a compiler.
        """
        if (seen := (job.request.digest, job.context, verdict, key)) in self._jobs:
            return
        if why := why_unrecordable(job):
            raise Uncacheable(Cause.OPTION, why)
        if not job.compiler.tool:  # which `warm` does not schedule
            self._append([self._writer.record(job, verdict, key)])
        else:
            self._add_buildable(job, verdict, seconds)
        self._jobs.add(seen)

    def _add_buildable(self, job: Job, verdict: Verdict, seconds: float) -> None:
        records: list[Record] = []
        if not job.context.is_native:
            records.append({"cupy": self._clients[job.context.client].version})
        job = job if job.compiler.tool == COMMAND else self._with_file_versions(job)
        record = self._writer.record(job, verdict)
        record["after"] = self._previous
        if seconds >= _SLOW_SECONDS:
            record["seconds"] = round(seconds)
        self._append([*records, record])
        self._previous = schema.short_identity(record)

    def _append(self, records: list[Record]) -> None:
        with jsonl.exclusive(self._path) as file:  # this also excludes our other threads
            self._catch_up(file)
            file.writelines(jsonl.encoded(x) for x in records if _key(x) not in self._recorded)

    def _with_file_versions(self, job: Job) -> Job:
        """Add the hash of the file that the source names, and of those that it was read from."""
        job = source_versions.with_named_file(job)
        opened = map(source_versions.of_file, self._files_of(job.request.source))
        return job.with_versions(*dict.fromkeys((*job.context.versions, *filter(None, opened))))

    def _catch_up(self, file: IO[bytes]) -> None:
        """Add the records that were appended since the last call to `_recorded`.

        Also prepare for appending: cut off a partial last line, and give an empty file its header.
        """
        offset, row = self._last_read
        file.seek(offset)
        if file.read(len(row)) != row:  # the file was compacted meanwhile, so read it all again
            file.seek(0)
        while row := file.readline():
            offset = file.tell() - len(row)
            if not row.endswith(b"\n"):  # a killed writer left a partial line
                file.truncate(offset)
                break
            if row.strip():
                self._recorded.add(_key(json.loads(row)))
            self._last_read = (offset, row)
        if not file.seek(0, os.SEEK_END):
            file.write(jsonl.encoded(schema.HEADER))


def _key(record: Record) -> str:
    """Return a key that is equal for records of the same kernel with the same `NOTES` fields.

    A record that has no `after` differs too, so that it gains one.
    """
    return schema.identity(record) + repr(["after" in record, *map(record.get, schema.NOTES)])
