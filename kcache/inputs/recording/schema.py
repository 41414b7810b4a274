"""A record, which is one line of a recording or a journal: its fields, and how they are checked."""

import json
import re
from collections import defaultdict
from typing import Any, Final, TypedDict, cast

import msgspec

from kcache.model import targets
from kcache.model.reasons import Verdict
from kcache.model.request import COMMAND, TRITON, digest_of
from kcache.tools import TOOLS
from kcache.util import text
from kcache.util.errors import UsageError


class Record(TypedDict, total=False):
    """A record's fields. Empty ones are left out. docs/internals/formats.md explains them."""

    # The header, and the record that names a CuPy version that has recorded into the file.
    format: str
    version: int
    cupy: str

    # The request.
    name: str
    tool: str
    client: str
    library: str
    options: list[str]
    emit: str
    arch: str
    name_expressions: list[str]
    headers: dict[str, str]
    parts: dict[str, "Record"]
    output: str
    binaries: dict[str, str]
    variables: dict[str, str]
    source: str

    # In place of a request: a framework's artifact. A Triton kernel has `made_for` too.
    artifact: str
    kind: str
    made_for: str

    # Its include context.
    cupy_headers: bool
    include: list[str]
    file: str
    program: str
    cwd: str
    line: str
    line_name: str
    spelled: dict[str, str]
    spelled_from: str
    home: str

    # NOTES: facts about the kernel that are not part of its identity.
    release: str
    verdict: str
    packages: dict[str, str]
    hashes: dict[str, str]
    files: list[str]
    missed: bool

    # SCHEDULING: when the program requested the kernel, and the time and memory of a costly one.
    after: str
    seconds: int
    megabytes: int

    # MISS_FIELDS: what the journal adds.
    time: str
    target: str
    count: int
    run: str
    why: dict[str, Any]


VERSION = 4
HEADER = Record(format="kcache-recording", version=VERSION)
_PATTERNS = {
    "emit": "|".join([*targets.EMITS, re.escape(targets.BOTH), targets.ADDED]),
    "arch": rf"(sm_[0-9]{{2,3}}[af]|{targets.DEFAULT})?",
    "target": r"((sm|compute)_[0-9]{2,3}[af]?)?",
    "verdict": "|".join(Verdict),
    "client": r"[\w.+-]*",
    "artifact": "[0-9a-f]{64}/[0-9a-f]{64}",
    "tool": "|".join(TOOLS),
}
# These are not part of a kernel's identity.
NOTES = ("release", "verdict", "packages", "hashes", "files", "missed")
SCHEDULING = ("after", "seconds", "megabytes")  # nor are these, which later runs never change
START = "start"  # the `after` of a process's first kernel
MOST_SECONDS = 86400  # so that an absurd time can't overflow a schedule
MISS_FIELDS = ("time", "target", "count", "run", "why")  # what a journal adds

_MERGED_NOTES: Final = ("packages", "hashes")  # the notes that are combined when two records merge


def without(record: Record, *keys: str) -> Record:
    return cast(Record, {key: value for key, value in record.items() if key not in keys})


def without_empty_fields(**fields: object) -> Record:
    return cast(Record, {key: value for key, value in fields.items() if value})


def checked(record: Any, is_first: bool = False) -> Record:
    """Validate a parsed line, and return it as a record. Raise UsageError if it is malformed.

    With `is_first`, the line must be the header. A later line may be a header too, where one
    recording was appended to another.
    """
    if is_first or (isinstance(record, dict) and "format" in record):
        if not isinstance(record, dict) or record.get("format") != HEADER["format"]:
            raise UsageError("not a kcache recording")
        if (version := record.get("version")) not in range(1, VERSION + 1):
            raise UsageError(
                f"this kcache reads versions 1 to {VERSION}, not {version!r}; upgrade it"
            )
    elif not isinstance(record, dict) or not _has_a_subject(record):
        raise UsageError("not a kernel's record")
    try:
        known = msgspec.convert(record | {"why": {}}, Record)  # `journal.why` checks that field
    except (msgspec.ValidationError, UnicodeError) as error:
        field = re.search(r"`\$\.(\w+)", str(error))
        raise UsageError(f"{field[1] if field else 'a field'!r} is malformed") from None
    text.checked(json.dumps(known, ensure_ascii=False), "a field")
    for key, value in known.items():
        if key in _PATTERNS and not re.fullmatch(_PATTERNS[key], str(value)):
            raise UsageError(f"{key!r} is malformed")
    if not all("source" in checked(part) for part in known.get("parts", {}).values()):
        raise UsageError("'parts' is malformed")
    return cast(Record, record)


def _has_a_subject(record: dict[str, Any]) -> bool:
    return isinstance(record.get("source", record.get("artifact", record.get("cupy"))), str)


def is_kernel(record: Record) -> bool:
    """Return whether `warm` has something to build or to find for a record."""
    return "source" in record or "artifact" in record


def verdict(record: Record) -> Verdict:
    return Verdict(record.get("verdict", Verdict.COMPILED))


def is_outdated_by_an_edit(record: Record) -> bool:
    """Return whether recording again drops the record, once a file in its `hashes` has changed."""
    return "artifact" in record or record.get("tool") in (TRITON, COMMAND)


def is_from_a_journal(record: Record) -> bool:
    return "time" in record or "missed" in record


def identity(record: Record) -> str:
    """Return a digest that is equal for records of the same kernel.

    It leaves out the name, `SCHEDULING`, `MISS_FIELDS`, and for a kernel also `NOTES` and `cupy`.
    """
    notes = (*NOTES, "cupy") if is_kernel(record) else ()
    ignored = ("name", *SCHEDULING, *MISS_FIELDS, *notes)
    return digest_of([("line", json.dumps(without(record, *ignored), sort_keys=True))])


def short_identity(record: Record) -> str:
    """Return the value of `after` in the record of the kernel that was requested next."""
    return identity(record)[:8]


def in_program_order(records: list[Record]) -> list[Record]:
    """Return the records as their `after` fields chain them, with several chains taking turns.

    Each record names only its predecessor, so that a new kernel changes no other line of the file.
    Records that are in no chain come last, in the order given.
    """
    identities = [short_identity(record) for record in records]
    known, followers = set(identities), defaultdict(list)
    for number, record in enumerate(records):
        if "after" in record:
            followers[record["after"] if record["after"] in known else START].append(number)
    chained = followers.pop(START, [])
    for number in chained:  # also visits the numbers that this loop appends
        chained += followers.pop(identities[number], [])
    return [records[number] for number in dict.fromkeys([*chained, *range(len(records))])]


def merged(earlier: Record, later: Record) -> Record:
    """Return one record for two of the same kernel. The later one's fields win, with exceptions.

    `packages` and `hashes` are combined, a later verdict of `untried` is ignored, and `missed` is
    kept only if the later record has it. The earlier `SCHEDULING` fields stay.
    """
    record = earlier | (without(later, *SCHEDULING) if "after" in earlier else later)
    record["verdict"] = verdict(earlier if verdict(later) is Verdict.UNTRIED else later)
    if record["verdict"] is Verdict.COMPILED:
        del record["verdict"]
    if "missed" not in later:
        record.pop("missed", None)
    for key in _MERGED_NOTES:
        if key in record:
            record[key] = dict(sorted((earlier.get(key, {}) | later.get(key, {})).items()))
    return record
