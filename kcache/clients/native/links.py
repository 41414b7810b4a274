"""A call to nvJitLink as a job, and the job's entry as the getters would give it."""

import os
import struct
from collections.abc import Iterator, Mapping

from kcache.clients.native.fields import Field
from kcache.model import targets
from kcache.model.client import Profile
from kcache.model.entry import Entry
from kcache.model.request import Job, Part, Site, content_digest
from kcache.support import text
from kcache.support.errors import UsageError
from kcache.tools.includes import NOWHERE, Replay
from kcache.tools.nvjitlink import inputs
from kcache.tools.nvjitlink.inputs import Input
from kcache.tools.nvjitlink.tool import TOOL as LINKER
from kcache.tools.tool import Call

_LETTERS = {"cubin": "C", "ptx": "P", "info log": "L", "error log": "R"}

Makers = Mapping[str, tuple[Job, str]]  # by the digest of an output: its job, and its kind


def job(fields: list[Field], profile: Profile, site: Site, makers: Makers) -> Job:
    """Raises UsageError for a call that is best left to the real library."""
    parsed = LINKER.parse(text.decode(data) for letter, data in fields if letter == "o")
    if len(parsed.targets) != 1 or not parsed.targets[0].startswith("sm_"):
        raise UsageError("its options name no single GPU")
    emit = "ptx" if "-ptx" in parsed.options else "cubin"
    if b"nvJitLinkAdd" in dict(fields)["f"]:  # the question is whether it takes the last one
        last = max(n for n, (letter, _) in enumerate(fields) if letter == "k")
        fields, emit = fields[last:], targets.ADDED
    listed, binaries, files = _inputs(fields, site.cwd)
    site = site._replace(search=tuple(dict.fromkeys(map(os.path.dirname, files))))
    if [Replay(site).find("search", NOWHERE, os.path.basename(f)).path for f in files] != files:
        raise UsageError("two of its files have one name")
    made = ((name, makers.get(content_digest(data))) for name, data in binaries.items())
    parts = tuple(Part(name, *maker) for name, maker in made if maker)
    kernel = parts[0].job.name.partition("@")[0] if parts else "link"
    arch, _ = targets.with_output(targets.combined(parsed.targets), emit)
    source, site = inputs.listed(listed), profile.marked(site)
    call = Call(
        profile.compiler, f"{kernel}@{site.client}", source, parsed.options, arch, emit, site
    )
    return LINKER.job(call._replace(binaries=binaries))._replace(parts=parts)


def answer(entry: Entry) -> Iterator[Field]:
    if entry.refused:
        raise UsageError("nvJitLink refuses it")  # with a status of its own
    yield "S", b"\0"
    outputs = {entry.emit: entry.binary, **entry.other_outputs}
    for kind, letter in _LETTERS.items():
        if kind in outputs:
            yield letter, b"\0" + outputs[kind]
        elif status := outputs.get(f"{kind} status"):
            yield letter, status


def _inputs(fields: list[Field], cwd: str) -> tuple[list[Input], dict[str, bytes], list[str]]:
    """The list of them, the data of some, and the paths of the others."""
    groups: list[dict[str, bytes]] = []
    for letter, data in fields:
        if letter == "k":
            groups.append({})
        if groups and letter in "kdtn":
            groups[-1][letter] = data
    listed, binaries, files = [], {}, []
    for number, group in enumerate(groups):
        if not (kind := inputs.KINDS.get(int.from_bytes(group["k"], "little"))):
            raise UsageError("one of its inputs is of a kind that kcache does not know")
        name = text.decode(group["n"]) if "n" in group else None
        if "t" in group:
            files.append(_unchanged(text.absolute(name or "", cwd), group["t"]))
            name = os.path.basename(files[-1])
        else:
            binaries[str(number)] = group["d"].rstrip(b"\0") if kind == "ptx" else group["d"]
        listed.append(Input(kind, name, is_file="t" in group))
    return listed, binaries, files


def _unchanged(path: str, stamp: bytes) -> str:
    try:
        status = os.stat(path)
    except OSError:
        raise UsageError(f"{path} is gone since it was added") from None
    if struct.unpack("<3Q", stamp) != (status.st_ino, status.st_size, status.st_ctime_ns):
        raise UsageError(f"{path} has changed since it was added")
    return path
