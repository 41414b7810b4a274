"""Read the misses in a journal, and check whether each kernel has been built since."""

import fnmatch
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from kcache.cache import recorded_keys
from kcache.cache.lookup import Stores
from kcache.inputs.recording import journal, jsonl
from kcache.inputs.recording.journal import Journal
from kcache.inputs.recording.reader import RecordReader
from kcache.inputs.recording.schema import Record
from kcache.inputs.sources import resolved
from kcache.model.client import Registry
from kcache.model.reasons import Miss, State, Status
from kcache.model.request import DEFAULT_CLIENT
from kcache.util.errors import NoCompilerError, UsageError


class Missed(NamedTuple):
    """A build that a program has missed, or would miss."""

    name: str
    arch: str
    miss: Miss
    times: int = 0  # how often programs have missed it
    last: str | None = None  # the time of the latest miss
    # Missing, built since, or unknown if `warm` can't build it here.
    state: Status | State = Status.MISSING
    defines: tuple[str, ...] = ()
    client: str = DEFAULT_CLIENT
    kind: str = ""  # of an artifact


def as_recorded(records: Iterable[Record]) -> list[Missed]:
    """Return the misses in a journal's records. All have the state MISSING, even if built since."""
    return [_missed(record) for record in records]


def find(
    stores: Stores, clients: Registry, subject: str | None, arch: Sequence[str]
) -> list[Missed]:
    """Return the journal's misses for the targets in `arch` (all if empty), with current states.

    `subject` is a name pattern or a source file to filter by, a copy of a journal to read in place
    of the store's own, or None for no filter.
    """
    if subject and _is_journal(subject):
        path = os.path.abspath(subject)
        records = journal.merged(jsonl.read(path))
    else:
        own = Journal(stores.own)
        path, records = own.path, own.records()
        if subject is not None:
            matches = _from_file(subject, path) if os.path.isfile(subject) else _named(subject)
            records = list(filter(matches, records))
    wanted = resolved(arch)
    records = [record for record in records if not wanted or record.get("target") in wanted]
    return _judged(records, path, stores, clients) if records else []


def journals(stores: Stores, subject: str | None) -> list[str]:
    """Return the paths of the journal files that `find` reads."""
    return [subject] if subject and _is_journal(subject) else Journal(stores.own).paths()


def _is_journal(subject: str) -> bool:
    """Return whether `subject` is to be read as a journal: it is a recording, or ends in .jsonl.

    A missing .jsonl file counts too, since a mistyped path must be an error, not "No misses".
    """
    return subject.endswith(".jsonl") or jsonl.is_recording(subject)


def _judged(records: list[Record], path: str, stores: Stores, clients: Registry) -> list[Missed]:
    """Return each record's miss, with whether the stores have the kernel by now as its `state`.

    `path` is the journal that the records came from.
    """
    reader, find_profile = RecordReader(path), cache(clients.profile)

    def state(record: Record) -> Status | State:
        if "artifact" in record:
            return (
                Status.BUILT
                if any(stores.entries(*recorded_keys.key_of(record)))
                else Status.MISSING
            )
        with suppress(UsageError, NoCompilerError):
            if "source" in record and (target := record.get("target") or record.get("arch")):
                job = reader.spec(record).job(find_profile, target)
                if stores.find(stores.with_link_inputs(job) or job):
                    return Status.BUILT
                return State.UNKNOWN if job.compiler.missing else Status.MISSING
        return State.UNKNOWN

    return [_missed(record)._replace(state=state(record)) for record in records]


def _missed(record: Record) -> Missed:
    name, arch = record.get("name", "kernel"), record.get("target", "")
    count = record.get("count", 1)
    defines = tuple(option[2:] for option in record.get("options", ()) if option.startswith("-D"))
    missed = Missed(name, arch, journal.why(record), count, record["time"], defines=defines)
    return missed._replace(client=record.get("client", DEFAULT_CLIENT), kind=record.get("kind", ""))


def _named(pattern: str) -> Callable[[Record], bool]:
    """Return a test for records whose name contains `pattern` in any case, or matches it as a glob.

    As for entries, a glob need not match the `@caller` at the end of a name.
    """

    def matches(record: Record) -> bool:
        name = record.get("name", "")
        globs = (pattern, f"{pattern}@*")
        return pattern.lower() in name.lower() or any(fnmatch.fnmatchcase(name, g) for g in globs)

    return matches


def _from_file(file: str, journal_path: str) -> Callable[[Record], bool]:
    reader = RecordReader(journal_path)
    real = os.path.realpath(file)
    return lambda record: any(os.path.realpath(path) == real for path, _ in reader.files(record))


def by_cause(misses: Iterable[Missed]) -> dict[str, list[Missed]]:
    """Group misses by cause, largest group first. In each, the kernels not built yet come first.

    Misses with no known cause go under a general one if a similar entry was found, and otherwise
    under "", which comes last.
    """
    groups: dict[str, list[Missed]] = {}
    for missed in sorted(misses, key=lambda missed: (missed.state is Status.BUILT, missed.name)):
        fallback = "a change from a stored kernel" if missed.miss.nearest else ""
        groups.setdefault(missed.miss.cause or fallback, []).append(missed)
    return dict(sorted(groups.items(), key=lambda group: (not group[0], -len(group[1]))))
