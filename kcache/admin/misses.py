"""The misses in a journal, and whether each has been built since."""

import fnmatch
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from kcache.cache.lookup import Stores
from kcache.inputs.recording import journal, jsonl
from kcache.inputs.recording.journal import Journal
from kcache.inputs.recording.reader import RecordReader
from kcache.inputs.recording.schema import Record
from kcache.inputs.sources import resolved
from kcache.model.client import Registry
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


def as_kept(records: Iterable[Record]) -> list[Missed]:
    return [_missed(record) for record in records]


def find(
    stores: Stores, clients: Registry, subject: str | None, arch: Sequence[str]
) -> list[Missed]:
    """Those of a pattern for names, of a source file, or in a copy of a journal. Or else all."""
    if subject and _is_a_copy(subject):
        path = os.path.abspath(subject)
        records = journal.merged(jsonl.read(path))
    else:
        path, records = (own := Journal(stores.own)).path, own.records()
        if subject is not None:
            is_file = os.path.isfile(subject)
            records = [*filter(_from_file(subject, path) if is_file else _named(subject), records)]
    wanted = [target for word in arch for target in resolved(word)]
    records = [record for record in records if not wanted or record.get("target") in wanted]
    return _judged(records, path, stores, clients) if records else []


def journals(stores: Stores, subject: str | None) -> list[str]:
    """The files that `find` reads."""
    return [subject] if subject and _is_a_copy(subject) else Journal(stores.own).paths()


def _is_a_copy(subject: str) -> bool:
    """A mistyped name must not look like a journal with no misses."""
    return subject.endswith(".jsonl") or jsonl.is_recording(subject)


def _judged(
    records: Iterable[Record], path: str, stores: Stores, clients: Registry
) -> list[Missed]:
    reader, find_profile = RecordReader(path), cache(clients.profile)

    def state(record: Record) -> Status | State:
        with suppress(UsageError, NoCompilerError):
            if "source" in record and record.get("target"):
                job = reader.spec(record).job(find_profile, record["target"])
                if stores.find(stores.completed(job) or job):
                    return Status.BUILT
                return State.UNKNOWN if job.compiler.missing else Status.MISSING
        return State.UNKNOWN

    return [_missed(record)._replace(state=state(record)) for record in records]


def _missed(record: Record) -> Missed:
    name, arch, count = (
        record.get("name", "kernel"),
        record.get("target", ""),
        record.get("count", 1),
    )
    defines = tuple(option[2:] for option in record.get("options", ()) if option.startswith("-D"))
    return Missed(name, arch, journal.why(record), count, record["time"], defines=defines)


def _named(pattern: str) -> Callable[[Record], bool]:
    """As a pattern chooses entries: a part of a name, or a glob."""

    def matches(record: Record) -> bool:
        name = record.get("name", "")
        globs = (pattern, f"{pattern}@*")
        return pattern.lower() in name.lower() or any(fnmatch.fnmatchcase(name, g) for g in globs)

    return matches


def _from_file(file: str, journal_path: str) -> Callable[[Record], bool]:
    reader = RecordReader(journal_path)
    return lambda record: (
        os.path.realpath(file) in (os.path.realpath(p) for p, _ in reader.files(record))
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
