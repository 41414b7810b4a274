"""The misses in a journal, and whether each has been built since."""

import fnmatch
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from kcache.cache.lookup import Stores
from kcache.inputs.recording import journal, records
from kcache.inputs.recording.journal import Journal
from kcache.inputs.recording.reader import LineReader
from kcache.inputs.recording.records import Line
from kcache.inputs.sources import resolved
from kcache.model.client import Client
from kcache.model.reasons import Miss, State, Status
from kcache.util.errors import NoCompilerError, UsageError


class Missed(NamedTuple):
    """A build that a program missed, or that one would miss."""

    name: str
    arch: str
    miss: Miss
    times: int = 0  # that a program has missed it
    last: str | None = None  # when
    state: Status | State = Status.MISSING  # or built, or unknown where `warm` can't build it
    defines: tuple[str, ...] = ()


def as_kept(lines: Iterable[Line]) -> list[Missed]:
    return [_missed(line) for line in lines]


def find(stores: Stores, client: Client, subject: str | None, arch: Sequence[str]) -> list[Missed]:
    """Those of a pattern for names, of a source file, or in a copy of a journal. Or else all."""
    if subject and _is_a_copy(subject):
        path = os.path.abspath(subject)
        lines = journal.merged(records.read(path))
    else:
        path, lines = (own := Journal(stores.own)).path, own.lines()
        if subject is not None:
            is_file = os.path.isfile(subject)
            lines = [*filter(_from_file(subject, path) if is_file else _named(subject), lines)]
    wanted = [target for word in arch for target in resolved(word)]
    lines = [line for line in lines if not wanted or line.get("target") in wanted]
    return _judged(lines, path, stores, client) if lines else []


def journals(stores: Stores, subject: str | None) -> list[str]:
    """The files that `find` reads."""
    return [subject] if subject and _is_a_copy(subject) else Journal(stores.own).paths()


def _is_a_copy(subject: str) -> bool:
    """A mistyped name must not look like a journal with no misses."""
    return subject.endswith(".jsonl") or records.is_recording(subject)


def _judged(lines: Iterable[Line], path: str, stores: Stores, client: Client) -> list[Missed]:
    reader, find_profile = LineReader(path), cache(client.profile)

    def state(line: Line) -> Status | State:
        with suppress(UsageError, NoCompilerError):
            if "source" in line and line.get("target"):
                job = reader.recipe(line).job(find_profile, line["target"])
                if stores.find(stores.completed(job) or job):
                    return Status.BUILT
                return State.UNKNOWN if job.compiler.missing else Status.MISSING
        return State.UNKNOWN

    return [_missed(line)._replace(state=state(line)) for line in lines]


def _missed(line: Line) -> Missed:
    name, arch, count = line.get("name", "kernel"), line.get("target", ""), line.get("count", 1)
    defines = tuple(option[2:] for option in line.get("options", ()) if option.startswith("-D"))
    return Missed(name, arch, journal.why(line), count, line["time"], defines=defines)


def _named(pattern: str) -> Callable[[Line], bool]:
    """As a pattern chooses entries: a part of a name, or a glob."""

    def matches(line: Line) -> bool:
        name = line.get("name", "")
        globs = (pattern, f"{pattern}@*")
        return pattern.lower() in name.lower() or any(fnmatch.fnmatchcase(name, g) for g in globs)

    return matches


def _from_file(file: str, journal_path: str) -> Callable[[Line], bool]:
    reader = LineReader(journal_path)
    return lambda line: (
        os.path.realpath(file) in (os.path.realpath(p) for p, _ in reader.files(line))
    )


def by_cause(misses: Iterable[Missed]) -> dict[str, list[Missed]]:
    """The commonest cause first, and within it those that are still missing."""
    groups: dict[str, list[Missed]] = {}
    for missed in sorted(misses, key=lambda missed: (missed.state is Status.BUILT, missed.name)):
        cause = missed.miss.cause or (
            "a change from a stored kernel" if missed.miss.nearest else ""
        )
        groups.setdefault(cause, []).append(missed)
    return dict(sorted(groups.items(), key=lambda group: (not group[0], -len(group[1]))))
