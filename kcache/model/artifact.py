"""Artifacts: the named files that a framework has compiled or tuned, under its own key.

kcache can ship an artifact but not rebuild it. Its file has the same frame as an entry's:

9 bytes   "kcacheA1\\n"
32 bytes  SHA-256 of all that follows
4 bytes   the length of the head, as a little-endian uint32
head      JSON: the request, conditions and variant, each file's size, and the provenance
files     back to back, deflated
"""

import json
import os
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from kcache.model import stored
from kcache.model.entry import Provenance
from kcache.model.request import IncludeContext, SourceVersion, content_digest, digest_of
from kcache.util import text
from kcache.util.cached import cached
from kcache.util.errors import DamagedError

HASHED = "sha:"  # starts a detail that is only a hash, and so not worth showing

HEAD = stored.BODY + 4  # the offset of the head

_MAGIC = b"kcacheA1\n"
_SMALL_ARRAY_BYTES = 32
_MAX_UNPACKED_BYTES = 8 * stored.MAX_BYTES
_PLAIN_NAME = re.compile(r"(?!\.\.?$)[^/\0]{1,255}")  # a file's name must not lead out of a folder
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


class Kind(StrEnum):
    """What an artifact holds. The values appear in JSON and in keys."""

    KERNEL = "kernel"  # a Triton kernel's files, as release 0.3.0 stored them
    TUNING = "tuning"  # the result of an autotuner, as JSON
    LIBRARY = "library"  # a shared library for the host, such as one of Triton's launchers
    GRAPH = "graph"  # Inductor's compiled graph, pickled
    AUTOGRAD = "autograd"  # AOTAutograd's traced graph, pickled
    EXECUTABLE = "executable"  # XLA's

    @property
    def is_host_code(self) -> bool:
        return self not in (Kind.KERNEL, Kind.TUNING)


class ArtifactRequest(NamedTuple):
    """What a framework looks up. Only the first three fields are hashed."""

    client: str
    kind: Kind
    framework_key: str
    name: str
    version: str  # of the framework
    arch: str = "host"
    defines: str = ""  # tells the specializations of one kernel apart in a list
    details: Mapping[str, str] = {}  # the parts of the framework's key, as far as it tells them
    versions: tuple[SourceVersion, ...] = ()  # of the user's files that define it

    @property
    def digest(self) -> str:
        return digest_of(
            [("client", self.client), ("kind", self.kind), ("key", self.framework_key)]
        )

    @property
    def context(self) -> IncludeContext:
        return IncludeContext(tool=self.client, client=self.client, versions=self.versions)


def hashed(detail: str) -> str:
    return HASHED + content_digest(detail.encode(errors="replace"))[:16]


def is_data(sizes: Sequence[int]) -> bool:
    """Return whether constant arrays of these sizes, in bytes, count as the program's data.

    A few small ones do not: compilers make those themselves, as for a generator of random numbers.
    """
    return max(sizes, default=0) >= _SMALL_ARRAY_BYTES or sum(sizes) > 4 * _SMALL_ARRAY_BYTES


def key_of(request: ArtifactRequest, conditions: Mapping[str, str], variant: str = "") -> str:
    """Return an artifact's key. Its second half leaves out `variant`: see `key_ending`."""
    ending = key_ending(request, conditions)
    return digest_of([("ending", ending), ("variant", variant)])[:32] + ending


def key_ending(request: ArtifactRequest, conditions: Mapping[str, str]) -> str:
    """Return how the keys of all of a request's artifacts end that are valid under `conditions`."""
    listed = json.dumps(conditions, sort_keys=True)
    return digest_of([("request", request.digest), ("conditions", listed)])[:32]


@dataclass(frozen=True)
class Artifact:
    """A decoded artifact file. It has the fields of `Stored`."""

    request: ArtifactRequest
    conditions: Mapping[str, str]  # what its validity needs, but the framework's key leaves out
    variant: str  # tells apart several results under one key, such as graphs with other guards
    has_data: bool  # the compiler has built some of the program's arrays into it
    is_legacy: bool  # release 0.3.0 stored it, taking the framework's key and folder on trust
    built: Provenance = field(repr=False)
    file: bytes = field(repr=False)
    load_files: Callable[[], dict[str, bytes]] = field(repr=False, compare=False)

    @cached
    def files(self) -> dict[str, bytes]:
        """The framework's files by name, unpacked on first use. May raise DamagedError."""
        return self.load_files()

    @cached
    def key(self) -> str:
        return key_of(self.request, self.conditions, self.variant)

    @property
    def request_digest(self) -> str:
        return self.request.digest

    @property
    def name(self) -> str:
        return self.request.name

    @property
    def defines(self) -> str:
        return self.request.defines

    @property
    def arch(self) -> str:
        return self.request.arch

    @property
    def emit(self) -> str:
        return self.request.kind.value

    @property
    def source_digest(self) -> str:
        return content_digest(text.encode(self.request.framework_key))

    @property
    def compiler(self) -> str:
        return f"{self.request.client} {self.request.version}"

    @property
    def is_host_code(self) -> bool:
        return self.request.kind.is_host_code


def create(
    request: ArtifactRequest,
    conditions: Mapping[str, str],
    variant: str,
    files: Mapping[str, bytes],
    built_at: float,
    seconds: float,
    has_data: bool = False,
) -> Artifact:
    head = request._asdict() | {
        "conditions": conditions,
        "variant": variant,
        "has_data": has_data,
        "files": {name: len(data) for name, data in files.items()},
        "built": {"host": os.uname().nodename, "time": built_at, "seconds": seconds},
    }
    encoded = json.dumps(head, separators=(",", ":")).encode()
    packed = zlib.compress(b"".join(files.values()), 1)
    return decode(stored.framed(_MAGIC, len(encoded).to_bytes(4, "little") + encoded + packed))


def decode(data: bytes) -> Artifact:
    stored.check_frame(_MAGIC, data, "an artifact file")
    return decode_head(data)


def head_end(start: bytes) -> int:
    """Return the offset at which a file's head ends, given its first `HEAD` bytes or more."""
    return HEAD + int.from_bytes(start[stored.BODY : HEAD], "little")


def decode_head(data: bytes) -> Artifact:
    """Decode a file that may end after its head. The checksum is not verified."""
    try:
        head = json.loads(data[HEAD : head_end(data)])
        names = (name for name in ArtifactRequest._fields if name not in ("details", "versions"))
        texts = {name: head[name] for name in names}
        versions = tuple(SourceVersion._make(map(str, row)) for row in head.get("versions", ()))
        conditions, details, sizes, built = map(
            head.get, ("conditions", "details", "files", "built")
        )
        values = (*texts.values(), *conditions.values(), *details.values(), head["variant"])
        text.encode("".join([*values, built["host"]]))  # which fails unless all are valid text
        if not all(
            _PLAIN_NAME.fullmatch(k) and type(n) is int and n >= 0 for k, n in sizes.items()
        ):
            raise ValueError("a file's name or size is impossible")
        when, seconds = float(built["time"]), float(built["seconds"])
        if not (texts["client"].isidentifier() and 0 <= when < 1e11 and 0 <= seconds < 1e11):
            raise ValueError("its client or time is impossible")
        texts["kind"] = Kind(head["kind"])
        request = ArtifactRequest(**texts, details=details, versions=versions)
    except _MALFORMED as error:
        raise DamagedError(f"malformed head: {error!r}") from None
    provenance = Provenance(request.context, built["host"], when, seconds, pch=False)
    return Artifact(
        request,
        conditions,
        head["variant"],
        bool(head.get("has_data")),
        "has_data" not in head,
        provenance,
        data,
        lambda: _files(data[head_end(data) :], sizes),
    )


def decode_foreign(data: bytes, key: str) -> Artifact:
    """Decode an untrusted file. Raise DamagedError unless it unpacks, and has the key `key`."""
    artifact = decode(data)
    if artifact.key != key:
        raise DamagedError("its key does not follow from its inputs")
    artifact.load_files()
    return artifact


def _files(packed: bytes, sizes: Mapping[str, int]) -> dict[str, bytes]:
    total = sum(sizes.values())
    try:
        data = zlib.decompressobj().decompress(packed, min(total, _MAX_UNPACKED_BYTES) + 1)
    except zlib.error as error:
        raise DamagedError(f"malformed files: {error}") from None
    if len(data) != total:
        raise DamagedError("its files have the wrong size")
    files, start = {}, 0
    for name, size in sizes.items():
        files[name], start = data[start : start + size], start + size
    return files
