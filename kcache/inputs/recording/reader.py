"""Turn records into kernel specs for this machine, and detect the ones that are out of date."""

import binascii
import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from kcache import tools
from kcache.inputs import source_versions
from kcache.inputs.kernel import KernelSpec
from kcache.inputs.recording import commands, portable, schema
from kcache.inputs.recording.schema import Record
from kcache.model import targets
from kcache.model.client import FindProfile, Profile
from kcache.model.reasons import Verdict
from kcache.model.request import (
    COMMAND,
    DEFAULT_CLIENT,
    DEFAULT_TOOL,
    NO_FOLDER,
    TRITON,
    IncludeContext,
    SourceVersion,
)
from kcache.util import text, units
from kcache.util.errors import UsageError
from kcache.util.logs import DeploymentWarnings

_CLIENT = "CuPy"
_WHERE_FOUND = {TRITON: "in this environment", COMMAND: "on PATH"}
_NOT_INSTALLED = "that is not installed here; install it, or warm where it is"


def specs(
    records: list[Record], path: str, find_profile: FindProfile, deployment: DeploymentWarnings
) -> list[KernelSpec]:
    """Return a spec for each of the `records` that has a source. `path` is the file they came from.

    Warn through `deployment`, which `--strict` fails on, of missing packages, a different compiler,
    misses with no source, and records made with another version of a package or file. In a store's
    own journal, such outdated records are dropped without a warning.
    """
    reader, is_own_journal = RecordReader(path), path.endswith(portable.JOURNAL_ENDING)
    made = [(record, reader.spec(record)) for record in records if "source" in record]
    for name in sorted(reader.missing_packages):
        deployment.warn(f"{path} needs {name}, which is not installed here; -I can stand in")
    left = [each.get("name") for each in records if "why" in each and not schema.is_kernel(each)]
    if left:
        deployment.warn(
            f"{path} has {units.count(len(left), 'kernel')} that `warm` can't build, such as"
            f" {left[0]}; `kcache inspect --misses` says why"
        )
    if not made:
        return []
    # A library that is known only by its file's name may not be the one that the program loads.
    compilers = {(x["release"], s.tool, s.context.library) for x, s in made if "release" in x}
    for release, tool_name, library in sorted(compilers):
        if (here := find_profile(tool_name, library).compiler).identity and here.name != release:
            where = _WHERE_FOUND.get(tool_name, "on LD_LIBRARY_PATH")
            deployment.warn(
                f"{path} was recorded with {release}, but {here.path} is {here.name};"
                f" put the program's own {where}"
            )
    versions = _Versions(reader, records, find_profile(DEFAULT_TOOL, ""))
    versioned = [versions.with_versions(record, spec) for record, spec in made]
    if is_own_journal:  # no program here will request what an older version missed
        return [spec for spec in versioned if not spec.outdated]
    again = _record_again(path)
    if not all(schema.is_outdated_by_an_edit(record) for record, _ in made):
        again += " Delete it first to drop the old kernels."
    is_journal = all("time" in record for record, _ in made)
    for problem, number in versions.problems.items():
        remedy = "" if is_journal or problem.endswith(_NOT_INSTALLED) else again
        deployment.warn(f"{path} has {units.count(number, 'kernel')} {problem}{remedy}")
    return versioned


class RecordedArtifact(NamedTuple):
    """An artifact that a recording names."""

    record: Record
    outdated: str  # if a file that defines it has changed since, which one


def artifacts(
    records: list[Record], path: str, deployment: DeploymentWarnings
) -> list[RecordedArtifact]:
    """Return the artifacts among the records of the file at `path`. Warn of outdated ones."""
    reader = RecordReader(path)
    edits = [(record, reader.edited_file(record)) for record in records if "artifact" in record]
    found = [RecordedArtifact(record, file and _before_an_edit(file)) for record, file in edits]
    for problem, number in Counter(each.outdated for each in found if each.outdated).items():
        counted = units.count(number, "artifact")
        deployment.warn(f"{path} has {counted} {problem}{_record_again(path)}")
    return found


def _record_again(path: str) -> str:
    return f"; record it again, with `kcache run --record {shlex.quote(path)} -- COMMAND`."


def _before_an_edit(file: str) -> str:
    return f"recorded before {file} changed"


class RecordReader:
    """Converts the records of the file at `path` to kernel specs with local paths.

    A path in a package that is not installed is left out, and noted in `missing_packages`.
    """

    def __init__(self, path: str) -> None:
        self.missing_packages: set[str] = set()
        self._path = path
        self._decoded = cache(portable.decode)
        self._hash = cache(source_versions.of_file)

    def spec(self, record: Record, home: str = "") -> KernelSpec:
        name, home = record.get("name", "kernel"), home or portable.home(record, self._path)

        def local_path(recorded: str) -> str:
            found = recorded and self._decoded(recorded, home)
            if found is None:
                self.missing_packages.add(recorded.partition("/")[0])
            return found or ""

        try:
            options = _options(record)
            binaries = {k: binascii.a2b_base64(v) for k, v in record.get("binaries", {}).items()}
        except (UsageError, ValueError) as error:
            raise UsageError(f"{self._path}: {name}: {error}") from None
        if record.get("tool") == COMMAND:
            return commands.spec(record, options, local_path)
        parts = tuple(
            (key, self.spec({"name": name} | part, home), part.get("output", ""))
            for key, part in record.get("parts", {}).items()
        )
        search = tuple(map(local_path, record.get("include", [])))
        file, cwd = local_path(record.get("file", "")), local_path(record.get("cwd", ""))
        line_path = local_path(record.get("line", ""))
        program, verdict = record.get("program", ""), schema.verdict(record)
        if verdict is Verdict.COMPILED and self._path.endswith(portable.JOURNAL_ENDING):
            # Tolerate a compile error: the headers may have changed since the miss, and no user
            # chose to list this kernel.
            verdict = Verdict.UNTRIED
        if verdict is Verdict.UNTRIED and not all(map(os.path.isdir, search)):
            # A compile error would be due to a folder that this machine lacks, so it must count.
            verdict = Verdict.COMPILED
        context = IncludeContext(
            file,
            tuple(filter(None, search)),
            (),
            cwd or home,
            re.sub('["\n]', "", line_path or record.get("line_name", "")),
            local_path(program) if "/" in program else program and f"{NO_FOLDER}/{program}",
            client=record.get("client") or DEFAULT_CLIENT,
            library=record.get("library", ""),
            spelled_from=local_path(record.get("spelled_from", "")),
            files=tuple(self._file(each, home) for each in record.get("files", ())),
        )
        spelled = record.get("spelled", {})
        spellings = [(local_path(meant), given) for given, meant in spelled.items()]
        calling_package = name.partition("@")[2].partition(".")[0]
        return KernelSpec(
            record["source"],
            _with_spellings(context, spellings),
            name,
            options,
            tuple(record.get("name_expressions", [])),
            record.get("headers", {}),
            record.get("emit"),
            default_options=False,  # the recorded options already include them
            default_folders=record.get("cupy_headers", False),
            own_target=record.get("arch", ""),
            tool=record.get("tool", DEFAULT_TOOL),
            verdict=verdict,
            binaries=binaries,
            parts=parts,
            recorded_target=record.get("target", ""),
            default_target=next(iter(targets.parse(record.get("made_for", ""))), ""),
            package=next(iter(record.get("packages", ())), calling_package),
            seconds=min(record.get("seconds", 0), schema.MOST_SECONDS),
        )

    def _file(self, recorded: str, home: str) -> str:
        """Return the local path for a line table, or just the file's name if there is none."""
        return ("/" in recorded and self._decoded(recorded, home)) or os.path.basename(recorded)

    def edited_file(self, record: Record) -> str:
        """Return the path of a file that has changed since the record was made, or "".

        A file that is gone does not count, since an image may be built without the sources.
        """
        hashes = ((self._hash(path), recorded) for path, recorded in self.files(record))
        return next((now.path for now, recorded in hashes if now and now.version != recorded), "")

    def files(self, record: Record) -> Iterator[tuple[str, str]]:
        """Yield the local path and the recorded hash of each source file in the record's `hashes`.

        A file in a package that is not installed is skipped.
        """
        for recorded, digest in record.get("hashes", {}).items():
            if path := self._decoded(recorded, portable.home(record, self._path)):
                yield path, digest


def _with_spellings(context: IncludeContext, spellings: list[tuple[str, str]]) -> IncludeContext:
    """Return the context with `spellings`: pairs of a local path and how the program wrote it.

    Also work out the folder at which they start, and how a C library client wrote its source name.
    """
    inner = (pair for pair in spellings if ".." not in pair[1])
    starts = (path.removesuffix(text.absolute(given, "/").rstrip("/")) for path, given in inner)
    spelled_from = context.spelled_from or next(starts, context.cwd if spellings else "")
    if context.is_native and context.name and context.name not in dict(spellings):
        # A record may have only `line_name`, since a name outside the project is not portable.
        is_its_name = os.path.basename(context.line) == os.path.basename(context.name)
        is_relative = is_its_name and not context.line.startswith("/")
        if is_its_name and not is_relative:
            context = context._replace(line=context.name)
        spellings = [*spellings, (context.name, context.line if is_relative else context.name)]
    return context._replace(spellings=tuple(sorted(spellings)), spelled_from=spelled_from)


def _options(record: Record) -> tuple[str, ...]:
    tool = tools.named(record.get("tool", DEFAULT_TOOL))
    parsed = tool.parse(record.get("options", []))
    for option in parsed.options:
        if not tool.is_recordable(option):
            problem = "which could write files or run programs"
            raise UsageError(f"a recording may not pass {option}, {problem}")
    if parsed.folders or parsed.targets:
        raise UsageError("a recording's options name no folder and no target")
    return parsed.options


class _Versions:
    """Compares the package versions and file hashes in a recording with those on this machine.

    A record is up to date if each local version appears in it, or in another record that is not
    from a journal. A journal's record says nothing of others: its program may have ended there.
    """

    def __init__(self, reader: RecordReader, records: list[Record], profile: Profile) -> None:
        self.problems: Counter[str] = Counter()  # the number of kernels with each problem
        self._reader = reader
        self._profile = profile
        self._package = cache(source_versions.of_installed)
        self._file = cache(source_versions.of_file)
        self._recorded: dict[str, set[str]] = defaultdict(set)
        for record in records:
            if not schema.is_from_a_journal(record):
                for subject, version in self._versions(record).items():
                    self._recorded[subject].add(version)

    def _versions(self, record: Record) -> dict[str, str]:
        client = {_CLIENT: record["cupy"]} if "cupy" in record else {}
        return {**client, **record.get("packages", {}), **dict(self._reader.files(record))}

    def with_versions(self, record: Record, spec: KernelSpec) -> KernelSpec:
        """Return the spec with `context.versions` set, and `outdated` too if one differs here.

        Each difference is counted in `problems`. So is a package that is not installed, though that
        does not make the spec outdated.
        """
        found, outdated, own = [], "", self._versions(record)
        is_generated = spec.source.startswith(self._profile.hints.generated_start)
        for subject, here in self._subjects(record):
            recorded = self._recorded[subject] | ({own[subject]} if subject in own else set())
            if here and (here.version in recorded or not recorded):
                if subject != _CLIENT or is_generated:
                    found.append(here)
            elif recorded:
                problem = _problem(subject, recorded, here)
                self.problems[problem] += 1
                if here:
                    found.append(here._replace(version=own.get(subject) or max(recorded)))
                    outdated = outdated or problem
        context = spec.context._replace(versions=tuple(found))
        return replace(spec, context=context, outdated=outdated)

    def _subjects(self, record: Record) -> Iterator[tuple[str, SourceVersion | None]]:
        """Yield the name and local version of each package and source file behind a record.

        CuPy is one of them if it made the request. A package that is not installed has the version
        None, and an unreadable file is skipped.
        """
        yield from ((name, self._package(name)) for name in record.get("packages", ()))
        if "client" not in record:
            yield _CLIENT, next(iter(self._profile.versions), None)
        for path, _ in self._reader.files(record):
            if here := self._file(path):  # a container image may be built without the sources
                yield path, here


def _problem(subject: str, recorded: set[str], here: SourceVersion | None) -> str:
    if here and here.kind == "file":
        return _before_an_edit(subject)
    now = f"this is {subject} {here.version}" if here else _NOT_INSTALLED
    return f"recorded with {subject} {', '.join(sorted(recorded))}, but {now}"
