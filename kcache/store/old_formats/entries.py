"""Decode the files of releases 0.1.0 to 0.3.0. docs/upgrading.md describes both formats."""

import base64
import json
import struct
import zlib
from collections import UserDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from kcache.model.entry import Copy, Entry, Includes, Inputs, Provenance, key_ending
from kcache.model.entryfile import BODY, MAGIC, MAX_BYTES, MAX_UNPACKED_BYTES, as_damage
from kcache.model.request import (
    DEFAULT_CLIENT,
    DEFAULT_TOOL,
    Clock,
    IncludeContext,
    Request,
    digest_of,
)
from kcache.store.old_formats import ARTIFACTS, ENTRIES
from kcache.tools import library_identity, variables
from kcache.util import blobs
from kcache.util.blobs import Blob
from kcache.util.cached import cached
from kcache.util.errors import DamagedError

_ERROR_SUFFIX = " refuses"  # ends the compiler's identity in a compile error
_TEXTS = "request_digest includes_digest source_digest name defines arch emit log report"


@dataclass(frozen=True, kw_only=True)
class OldEntry(Entry):
    """A tool's entry. Its compiler saw the start of 1970, and its `clock_macros` are not known."""

    bucket = ENTRIES
    is_before_0_3_0: bool

    @cached
    def key(self) -> str:
        compiler = self.compiler + _ERROR_SUFFIX * self.failed
        request, includes = self.request_digest, self.includes_digest
        return digest_of([("request", request), ("compiler", compiler), ("includes", includes)])


class OldArtifact(Entry):
    """A framework's entry. It is not known whether it `has_data`."""

    bucket = ARTIFACTS

    @cached
    def key(self) -> str:
        ending = key_ending(self.request_digest, self.conditions)
        return digest_of([("ending", ending), ("variant", self.variant)])[:32] + ending


def decode(file: Blob) -> Entry:
    """Like `entryfile.decode`, for either of the old formats."""
    decoder = {b"kcache 1\n": _entry, b"kcacheA1\n": _artifact}.get(file.read(0, len(MAGIC)))
    if not decoder:
        raise DamagedError("not an entry file")
    with as_damage("head"):
        return decoder(file)


def members_in(header: Mapping[str, Any]) -> Iterator[tuple[str, Blob]]:
    """Yield the name and file of each artifact that a bundle of version 1 has in its header."""
    with as_damage("artifacts"):
        for name, encoded in header.get("others", {}).items():
            yield name, blobs.of(base64.b64decode(encoded))


def with_defaults(context: IncludeContext) -> IncludeContext:
    """Return a context with the names of the first tool and client, which were left out."""
    tool, client = context.tool or DEFAULT_TOOL, context.client or DEFAULT_CLIENT
    return context._replace(tool=tool, client=client)


def _entry(file: Blob) -> Entry:
    head_size, inputs_size = (
        int.from_bytes(file.read(n, n + 4), "little") for n in (BODY, BODY + 4)
    )
    start = BODY + 8 + head_size
    head, end = json.loads(file.read(BODY + 8, start)), start + inputs_size
    built, tool, unset = head["built"], head.get("tool", DEFAULT_TOOL), head.get("unset_variables")
    site = built["site"] | {"versions": built["site"].get("stamps", ())}
    context = IncludeContext.from_json(
        [site.get(k, v) for k, v in IncludeContext()._asdict().items()]
    )
    parts = tuple(map(tuple, built.get("parts", ())))
    how = (built["host"], built["time"], built["seconds"], built["pch"], bool(built.get("guessed")))
    failed = head["compiler"].endswith(_ERROR_SUFFIX)

    def load_files() -> dict[str, bytes]:
        sizes = head.get("other_outputs", {})
        files = {} if failed else {head["emit"]: file.read(end)}
        files |= _split(file.read(end - sum(sizes.values()), end), sizes)
        return files | (_written(files, head["compiler"]) if unset is None else {})

    return OldEntry(
        **{name: head[name] + "" for name in _TEXTS.split()},
        tool=tool,
        compiler=head["compiler"].removesuffix(_ERROR_SUFFIX),
        failed=failed,
        stdout=head.get("stdout", ""),
        stderr=head.get("stderr", ""),
        unset_variables=variables.USUALLY_READ.get(tool, ()) if unset is None else tuple(unset),
        clock=Clock(),
        lowered_names=head["lowered_names"],
        built=Provenance(with_defaults(context), *how, parts),
        files=_Lazy(load_files),
        load_inputs=partial(_inputs, file, start, end),
        file=file,
        is_before_0_3_0=unset is None,
    )


def _written(files: Mapping[str, bytes], compiler: str) -> dict[str, bytes]:
    """Infer how many bytes nvJitLink's getters write for a link's logs, which 0.2.0 left out."""
    sizes = {kind: len(data) for kind, data in files.items() if kind.endswith(" log")}
    is_first = sizes and library_identity.release(compiler) == (12, 0)
    written = {kind: max(0, n - 1) if is_first else max(1, n) for kind, n in sizes.items()}
    return {f"{kind} written": struct.pack("<Q", n) for kind, n in written.items()}


def _inputs(file: Blob, start: int, end: int) -> Inputs:
    with as_damage("inputs"):
        fields = json.loads(zlib.decompressobj().decompress(file.read(start, end), MAX_BYTES))
        listed = fields["request"]["headers"]  # among them a link's inputs, under /NAME
        headers = [(name, value) for name, value in listed if name[:1] != "/"]
        binaries = [(name[1:], value) for name, value in listed if name[:1] == "/"]
        request = Request.from_json(fields["request"] | {"headers": headers, "binaries": binaries})
        copies = {int(number): Copy(*copy) for number, copy in fields["copies"].items()}
        return Inputs(request, Includes.from_json(fields["includes"]), copies)


def _artifact(file: Blob) -> Entry:
    start = BODY + 4 + int.from_bytes(file.read(BODY, BODY + 4), "little")
    head = json.loads(file.read(BODY + 4, start))
    client, built, sizes = head["client"], head["built"], head["files"]
    request = Request(head["framework_key"], (), head["arch"], head["kind"], framework=client)

    def load_files() -> dict[str, bytes]:
        most = min(sum(sizes.values()), MAX_UNPACKED_BYTES) + 1
        return _split(zlib.decompressobj().decompress(file.read(start), most), sizes)

    context = IncludeContext(tool=client, client=client)
    return OldArtifact(
        **{name: head[name] + "" for name in ("name", "defines", "arch", "variant")},
        request_digest=request.digest,
        source_digest=request.source_digest,
        includes_digest=Includes().digest,
        emit=request.emit,
        compiler=f"{client} {head['version']}",
        conditions=head["conditions"],
        details=head["details"],
        is_host_code=request.emit not in ("kernel", "tuning"),
        built=Provenance(context, built["host"], built["time"], built["seconds"]),
        files=_Lazy(load_files),
        load_inputs=lambda: Inputs(request),
        file=file,
    )


def _split(data: bytes, sizes: Mapping[str, int]) -> dict[str, bytes]:
    files, start = {}, 0
    for name, size in sizes.items():
        files[name], start = data[start : start + size], start + size
    if start != len(data):
        raise DamagedError("its files have the wrong size")
    return files


class _Lazy(UserDict[str, bytes]):
    """Files that are all unpacked when the first is asked for."""

    def __init__(self, load: Any) -> None:
        self._load = load

    @cached
    def data(self) -> dict[str, bytes]:  # type: ignore[override]
        with as_damage("files"):
            return dict(self._load())
