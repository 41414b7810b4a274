"""The entry file format, which stores, bundles, remotes and workers' replies all use.

9 bytes   "kcache 2\\n"
32 bytes  SHA-256 of all that follows
4 bytes   the length of the head, as a little-endian uint32
head      JSON: the fields of `Head`, and the sizes of the parts below
inputs    JSON, deflated: the request, the includes, and copies of the user's headers
files     back to back. Each is deflated, unless it is the main output or would not shrink.
"""

import hashlib
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any

from kcache.model.entry import Copy, Entry, Head, Includes, Inputs, Provenance
from kcache.model.request import Clock, IncludeContext, Request
from kcache.util import blobs, text
from kcache.util.blobs import Blob
from kcache.util.errors import DamagedError

MAGIC = b"kcache 2\n"
BODY = len(MAGIC) + 32  # the offset of what the checksum covers
MAX_BYTES = 256 << 20
MAX_UNPACKED_BYTES = 8 * MAX_BYTES

_FIELDS = tuple(each.name for each in fields(Head))
_PLAIN_NAME = r"(?!\.\.?(/|\Z))[^/\0]{1,255}"  # a path must not lead out of a folder
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


def create(head: Head, inputs: Inputs, files: Mapping[str, bytes]) -> Entry:
    """Encode an entry. `files` are by relative path, and the main output's is `head.emit`."""
    request, includes, copies = inputs
    packed_inputs = zlib.compress(_json([request.to_json(), includes.to_json(), copies]))
    packed = {
        k: v if k == head.emit else min(v, zlib.compress(v, 1), key=len) for k, v in files.items()
    }
    sizes = {name: (len(files[name]), len(data)) for name, data in packed.items()}
    listed = {name: getattr(head, name) for name in _FIELDS}
    encoded = _json(listed | {"inputs": len(packed_inputs), "files": sizes})
    body = b"".join([len(encoded).to_bytes(4, "little"), encoded, packed_inputs, *packed.values()])
    return decode(blobs.of(MAGIC + hashlib.sha256(body).digest() + body))


def decode(file: Blob) -> Entry:
    """Read a file's head, without verifying its checksum. The rest is read when it is needed."""
    with as_damage("head"):
        start = BODY + 4 + int.from_bytes(file.read(BODY, BODY + 4), "little")
        head = json.loads(file.read(BODY + 4, start))
        end = start + head["inputs"]
        context, *built, parts = head["built"]
        parts = tuple(map(tuple, parts))
        head["built"] = Provenance._make([IncludeContext.from_json(context), *built, parts])
        head["clock"] = Clock(*head["clock"])
        for name in ("unset_variables", "clock_macros"):
            head[name] = tuple(head[name])
        return Entry(
            **{name: head[name] for name in _FIELDS},
            files=_Files(file, end, head["files"]),
            load_inputs=partial(_inputs, file, start, end),
            file=file,
        )


def checksum_in(start: bytes) -> str:
    """Return the checksum that a file claims, given its first `BODY` bytes or more."""
    return start[len(MAGIC) : BODY].hex()


def checksum(entry: Entry) -> str:
    """Return the checksum at the start of an entry's file, by which releases list it."""
    return checksum_in(entry.file.read(0, BODY))


def verify_checksum(file: Blob) -> None:
    if file.sha256(BODY) != file.read(len(MAGIC), BODY):
        raise DamagedError("wrong checksum")


def check_foreign(entry: Entry, key: str) -> None:
    """Raise DamagedError unless an untrusted entry is well formed, and its inputs give `key`."""
    import msgspec  # which a hit does without

    with as_damage("head"):
        msgspec.convert({name: getattr(entry, name) for name in _FIELDS}, Head)
        text.encode("".join([entry.name, entry.defines, entry.compiler, entry.built.host]))
        if not all(0 <= n < 1e11 for n in (entry.built.time, entry.built.seconds)):
            raise ValueError("its time is impossible")
        if not (0 <= entry.clock.seconds < 2**38 and f"_{entry.tool}".isidentifier()):
            raise ValueError("its clock or tool is impossible")
        if not all(re.fullmatch(f"{_PLAIN_NAME}(/{_PLAIN_NAME})*", x) for x in entry.files):
            raise ValueError("a file's name is impossible")
    request, includes, _ = entry.inputs
    with as_damage("inputs"):
        derived = (request.digest, includes.digest, request.source_digest)
    claimed = (entry.request_digest, entry.includes_digest, entry.source_digest)
    if (*derived, request.arch, request.emit, key) != (*claimed, entry.arch, entry.emit, entry.key):
        raise DamagedError("its key does not follow from its inputs")
    for name in entry.files:
        for _ in chunks_of(entry, name):
            pass


def chunks_of(entry: Entry, name: str) -> Iterable[bytes]:
    """Return one of an entry's files in pieces, so that a large one is never all in memory."""
    return entry.files.chunks(name) if isinstance(entry.files, _Files) else [entry.files[name]]


@contextmanager
def as_damage(part: str) -> Iterator[None]:
    """Turn any error that malformed data causes into DamagedError."""
    try:
        yield
    except (*_MALFORMED, zlib.error) as error:
        raise DamagedError(f"malformed {part}: {error!r}") from None


class _Files(Mapping[str, bytes]):
    """An entry's files. Each is unpacked when it is asked for, which may raise DamagedError."""

    def __init__(self, file: Blob, start: int, sizes: dict[str, tuple[int, int]]) -> None:
        self._file, self._places = file, {}
        for name, (size, packed_size) in sizes.items():
            self._places[name], start = (size, start, start + packed_size), start + packed_size
        if start != file.size or sum(abs(size) for size, _ in sizes.values()) > MAX_UNPACKED_BYTES:
            raise ValueError("its files' sizes are impossible")

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, name: str) -> bytes:
        size, start, end = self._places[name]
        data = self._file.read(start, end)
        if size != end - start:
            try:  # in one call, since a folder has thousands of small files
                data = zlib.decompressobj().decompress(data, abs(size) + 1)
            except zlib.error as error:
                raise DamagedError(f"malformed files: {error!r}") from None
        if len(data) != size:
            raise DamagedError(f"its file {name!r} has the wrong size")
        return data

    def chunks(self, name: str) -> Iterator[bytes]:
        left, start, end = self._places[name]
        with as_damage("files"):
            packed = self._file.chunks(start, end)
            for chunk in packed if left == end - start else _inflated(packed):
                if (left := left - len(chunk)) < 0:
                    break
                yield chunk
        if left:
            raise DamagedError(f"its file {name!r} has the wrong size")


def _inflated(chunks: Iterable[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    for chunk in chunks:
        while data := inflater.decompress(chunk, blobs.CHUNK_BYTES):
            chunk = inflater.unconsumed_tail
            yield data


def _inputs(file: Blob, start: int, end: int) -> Inputs:
    with as_damage("inputs"):
        unpacked = zlib.decompressobj().decompress(file.read(start, end), MAX_BYTES)
        request, includes, copies = json.loads(unpacked)
        by_number = {int(number): Copy(*copy) for number, copy in copies.items()}
        return Inputs(Request.from_json(request), Includes.from_json(includes), by_number)


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
