"""A call to nvJitLink as a job, and the job's entry as the getters would give it."""

import os
import struct
from collections.abc import Iterator, Mapping

from kcache.clients.native.fields import SUCCESS, Answered, Field, Given, texts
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

_GETTERS = {
    "cubin": Answered.CUBIN,
    "ptx": Answered.PTX,
    "info log": Answered.LOG,
    "error log": Answered.ERROR_LOG,
}

Makers = Mapping[str, tuple[Job, str]]  # by the digest of an output: its job, and its kind


def adds_an_input(fields: list[Field]) -> bool:
    """Then the question is only whether nvJitLink would take the last one."""
    return b"nvJitLinkAdd" in dict(fields)[Given.FUNCTION]


def job(fields: list[Field], profile: Profile, site: Site, makers: Makers) -> Job:
    """Raises UsageError for a call that is best left to the real library."""
    parsed = LINKER.parse(texts(fields, Given.OPTION))
    if len(parsed.targets) != 1 or not parsed.targets[0].startswith("sm_"):
        raise UsageError("its options name no single GPU")
    emit = "ptx" if "-ptx" in parsed.options else "cubin"
    if adds_an_input(fields):
        last = max(n for n, (letter, _) in enumerate(fields) if letter == Given.KIND)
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
    yield Answered.STATUS, SUCCESS
    outputs = {entry.emit: entry.binary, **entry.other_outputs}
    for kind, letter in _GETTERS.items():
        if kind in outputs:
            yield letter, SUCCESS + outputs[kind]
        elif status := outputs.get(f"{kind} status"):
            yield letter, status


def _inputs(fields: list[Field], cwd: str) -> tuple[list[Input], dict[str, bytes], list[str]]:
    """The list of them, the data of some, and the paths of the others."""
    groups: list[dict[str, bytes]] = []
    for letter, data in fields:
        if letter == Given.KIND:
            groups.append({})
        if groups:
            groups[-1][letter] = data
    listed, binaries, files = [], {}, []
    for number, group in enumerate(groups):
        if not (kind := inputs.KINDS.get(int.from_bytes(group[Given.KIND], "little"))):
            raise UsageError("one of its inputs is of a kind that kcache does not know")
        name = text.decode(group[Given.NAME]) if Given.NAME in group else None
        if is_file := Given.STAMP in group:
            files.append(_unchanged(text.absolute(name or "", cwd), group[Given.STAMP]))
            name = os.path.basename(files[-1])
        else:
            data = group[Given.DATA]
            binaries[str(number)] = data.rstrip(b"\0") if kind == "ptx" else data
        listed.append(Input(kind, name, is_file=is_file))
    return listed, binaries, files


def _unchanged(path: str, stamp: bytes) -> str:
    try:
        status = os.stat(path)
    except OSError:
        raise UsageError(f"{path} is gone since it was added") from None
    if struct.unpack("<3Q", stamp) != (status.st_ino, status.st_size, status.st_ctime_ns):
        raise UsageError(f"{path} has changed since it was added")
    return path
