"""The entry file format, which stores, bundles, remotes and workers' replies all use.

9 bytes   "kcache 1\\n"
32 bytes  SHA-256 of all that follows
8 bytes   the lengths of the next two parts, each a little-endian uint32
head      JSON: the digests, name, target, lowered names, logs and provenance
inputs    JSON, deflated: the request, the includes, and copies of the user's headers;
          then any other outputs, whose kinds and sizes are in the head
binary    the rest
"""

import json
import struct
import zlib
from functools import partial

from kcache.model.entry import COMPILE_ERROR_SUFFIX, Copy, Entry, Includes, Inputs, Provenance
from kcache.model.request import Clock, IncludeContext, Request
from kcache.model.stored import BODY, MAX_BYTES, check_frame, framed
from kcache.util.errors import DamagedError

_MAGIC = b"kcache 1\n"
_LENGTHS = struct.Struct("<II")
_TEXTS: tuple[str, ...] = ("request_digest", "compiler", "includes_digest", "source_digest")
_TEXTS += ("name", "defines", "arch", "emit", "log", "report")
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, struct.error, zlib.error)


def encode(entry: Entry) -> bytes:
    request, includes, copies = entry.inputs
    head = _json(
        {name: getattr(entry, name) for name in _TEXTS}
        | {"compiler": entry.filed_compiler, "tool": entry.tool}
        | {"lowered_names": entry.lowered_names, "unset_variables": entry.unset_variables}
        | {"clock_macros": entry.clock_macros, "clock": entry.clock}
        | {"stdout": entry.stdout, "stderr": entry.stderr}
        | {"other_outputs": {kind: len(data) for kind, data in entry.other_outputs.items()}}
        | {"built": _provenance(entry.built)}
    )
    fields = {"request": request.to_json(), "includes": includes.to_json(), "copies": copies}
    inputs = zlib.compress(_json(fields))
    inputs += b"".join(entry.other_outputs.values())  # release 0.1.0 ignores these extra bytes
    body = _LENGTHS.pack(len(head), len(inputs)) + head + inputs + entry.binary
    return framed(_MAGIC, body)


def decode(data: bytes) -> Entry:
    check_frame(_MAGIC, data, "an entry file")
    try:
        head_size, inputs_size = _LENGTHS.unpack_from(data, BODY)
        head_end = BODY + _LENGTHS.size + head_size
        head = json.loads(data[head_end - head_size : head_end])
        built, tool = head["built"], head.get("tool", Entry.tool)
        if not all(isinstance(head[name], str) for name in _TEXTS) or not tool.isidentifier():
            raise TypeError("a field is not text")
        failed = head["compiler"].endswith(COMPILE_ERROR_SUFFIX)
        head["compiler"] = head["compiler"].removesuffix(COMPILE_ERROR_SUFFIX)
        unset, macros = head.get("unset_variables"), head.get("clock_macros")
        seconds, is_fixed = head.get("clock", Clock())
        return Entry(
            **{name: head[name] for name in _TEXTS},
            failed=failed,
            stdout=str(head.get("stdout", "")),
            stderr=str(head.get("stderr", "")),
            unset_variables=None if unset is None else tuple(map(str, unset)),
            clock_macros=None if macros is None else tuple(map(str, macros)),
            clock=Clock(int(seconds) % 2**38, bool(is_fixed)),
            lowered_names=dict(head["lowered_names"]),
            built=Provenance(
                IncludeContext.from_json(built["site"]),
                built["host"],
                float(built["time"]),
                float(built["seconds"]),
                bool(built["pch"]),
                bool(built.get("guessed")),
                tuple((str(a), str(b), str(c)) for a, b, c in built.get("parts", ())),
            ),
            binary=data[head_end + inputs_size :],
            load_inputs=partial(_inputs, data[head_end : head_end + inputs_size]),
            file=data,
            tool=tool,
            other_outputs=_outputs(data, head_end + inputs_size, head.get("other_outputs", {})),
        )
    except _MALFORMED as error:
        raise DamagedError(f"malformed head: {error!r}") from None


def is_compile_error(start: bytes) -> bool:
    """Return whether an entry holds a compile error, given the first kilobyte of its file."""
    return f'{COMPILE_ERROR_SUFFIX}","includes_digest"'.encode() in start


def decode_foreign(data: bytes, key: str) -> Entry:
    """Decode an untrusted entry file, such as a remote's, and recompute its key from its inputs.

    Raise DamagedError if the file is damaged, disagrees with its inputs, or has a key other than
    `key`.
    """
    entry = decode(data)
    request, includes, _ = entry.inputs
    try:
        derived = (request.digest, includes.digest, request.source_digest)
    except _MALFORMED as error:
        raise DamagedError(f"malformed inputs: {error!r}") from None
    claimed = (entry.request_digest, entry.includes_digest, entry.source_digest)
    if (*derived, request.arch, request.emit, key) != (*claimed, entry.arch, entry.emit, entry.key):
        raise DamagedError("its key does not follow from its inputs")
    return entry


def _provenance(built: Provenance) -> dict[str, object]:
    fields = {name: getattr(built, name) for name in ("host", "time", "seconds", "pch", "parts")}
    return {"site": built.context.to_json(), "guessed": built.speculative, **fields}


def _outputs(data: bytes, end: int, sizes: dict[str, int]) -> dict[str, bytes]:
    """Return the other outputs by kind. They lie back to back in `data`, up to offset `end`."""
    outputs, start = {}, end - sum(sizes.values())
    for kind, size in sizes.items():
        outputs[kind] = data[start : start + size]
        start += size
    return outputs


def _inputs(packed: bytes) -> Inputs:
    try:
        fields = json.loads(zlib.decompressobj().decompress(packed, MAX_BYTES))
        return Inputs(
            Request.from_json(fields["request"]),
            Includes.from_json(fields["includes"]),
            {int(number): Copy(*copy) for number, copy in fields["copies"].items()},
        )
    except _MALFORMED as error:
        raise DamagedError(f"malformed inputs: {error!r}") from None


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
