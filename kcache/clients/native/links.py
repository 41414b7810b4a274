"""Turn an nvJitLink call into a job, and its entry into what nvJitLink's getters return."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from kcache.clients.components import Components
from kcache.clients.native.fields import SUCCESS, AnswerTag, CallTag, Field, output, texts
from kcache.ipc.connection import Cancel
from kcache.model import targets
from kcache.model.client import Profile
from kcache.model.entry import Entry
from kcache.model.request import IncludeContext, Job, Part, content_digest
from kcache.tools.base import Call
from kcache.tools.nvjitlink import chain, inputs
from kcache.tools.nvjitlink.tool import TOOL as LINKER
from kcache.util import text
from kcache.util.errors import Cause, Uncacheable

_GETTERS = {
    "cubin": AnswerTag.CUBIN,
    "ptx": AnswerTag.PTX,
    "info log": AnswerTag.LOG,
    "error log": AnswerTag.ERROR_LOG,
}

# Maps an output's digest to the job that made it, and its kind ("" for the main output).
ProducersByDigest = Mapping[str, tuple[Job, str]]


class _Added(NamedTuple):
    """An input as the program added it."""

    kind: str
    name: str | None  # for a file, its path
    data: bytes
    is_file: bool


def adds_an_input(fields: list[Field]) -> bool:
    """Return whether the call adds an input to a link, as opposed to completing the link.

    Such a call asks only whether nvJitLink would accept the input with no error or message.
    """
    return any(tag == CallTag.CHAIN for tag, _ in fields)


class LinkCall:
    """The inputs and the options of one nvJitLink call.

    Its methods raise UsageError to leave the call to the real library.
    """

    def __init__(self, fields: list[Field], profile: Profile, context: IncludeContext) -> None:
        self._parsed = LINKER.parse(texts(fields, CallTag.OPTION))
        if len(self._parsed.targets) != 1 or not self._parsed.targets[0].startswith("sm_"):
            raise Uncacheable(Cause.OPTION, "its options name no single GPU")
        self._added = list(_added(fields))
        self._profile, self._context = profile, context
        self._files: dict[str, bytes] = {}  # the contents of inputs that the job names by path

    def job(self, producers: ProducersByDigest) -> Job:
        emit = "ptx" if "-ptx" in self._parsed.options else "cubin"
        return self._job(self._added, emit, producers, may_name_files=True)

    def _job(
        self, added: list[_Added], emit: str, producers: ProducersByDigest, may_name_files: bool
    ) -> Job:
        """Return the job that links these inputs, with the jobs that made them from `producers`.

        With `may_name_files`, the job refers to an unchanged input file by name, so that a
        recording need not hold the file's bytes.
        """
        cwd, listed, binaries, spelled = self._context.cwd, [], {}, []
        for number, (kind, name, data, is_file) in enumerate(added):
            path = text.absolute(name or "", cwd)
            if is_file and may_name_files and self._can_name(path, data):
                listed.append(inputs.Input(kind, os.path.basename(path), is_file=True))
                self._files[path] = data
                spelled.append(name or "")
            else:
                listed.append(inputs.Input(kind, name))
                binaries[str(number)] = data.rstrip(b"\0") if kind == "ptx" else data
        context = self._context._replace(search=_folders(self._files)).with_spellings(spelled, cwd)
        made = ((name, producers.get(content_digest(data))) for name, data in binaries.items())
        parts = tuple(Part(name, *producer) for name, producer in made if producer)
        kernel = parts[0].job.name.partition("@")[0] if parts else "link"
        arch, _ = targets.with_output(targets.combined(self._parsed.targets), emit)
        arguments = (inputs.listed(listed), self._parsed.options, arch, emit)
        call = Call(self._profile.compiler, f"{kernel}@{context.client}", *arguments)
        call = call._replace(context=self._profile.classify_folders(context), binaries=binaries)
        return LINKER.job(call)._replace(parts=parts)

    def _can_name(self, path: str, data: bytes) -> bool:
        """Return whether a job would find this file by its base name, and it still holds `data`.

        A job searches a list of folders, where an earlier file of that name would shadow this one.
        """
        folders = _folders([*self._files, path])
        earlier = folders[: folders.index(os.path.dirname(path))]
        is_hidden = any(os.path.exists(f"{each}/{os.path.basename(path)}") for each in earlier)
        return not is_hidden and _holds(path, data)

    def check_entry(self, entry: Entry) -> None:
        if entry.failed:  # a failed link has a status code that the entry does not hold
            raise Uncacheable(Cause.FAILED_LINK, "nvJitLink refuses it")
        for path, data in self._files.items():
            if not _holds(path, data):
                raise Uncacheable(Cause.LINK_INPUT, f"{path} changed while it was being linked")

    def step(
        self, earlier: str, session: str, is_open: bool, components: Components, cancel: Cancel
    ) -> tuple[bytes, bool]:
        """Return a verdict on the last input, and whether a worker was asked for it.

        The verdict is SILENT if nvJitLink accepts the input with no message, NOT_OPEN if the worker
        lacks the earlier inputs, and otherwise NOT_SILENT, as for any miss while frozen. `earlier`
        is the digest of the inputs that this call leaves out, and `session` identifies the link. If
        that `is_open` in a worker, the worker needs each further input, so none is looked up.
        """
        job = self._job(self._added, targets.ADDED, {}, may_name_files=False)
        if not is_open:
            known = job._replace(request=chain.step_request(job.request, self.chain(earlier)))
            is_stored = components.resolver.find(known) or components.resolver.fetch(known, cancel)
            if is_stored or self._is_accepted_in_an_old_format(components):
                return chain.SILENT, False
            if components.settings.frozen:
                return chain.NOT_SILENT, False
        job = job._replace(request=replace(job.request, paths=(earlier,)))
        return components.service.add_link_inputs(job, session, cancel).binary, True

    def chain(self, earlier: str) -> str:
        return chain.extended(earlier, (each[:3] for each in self._added))

    def _is_accepted_in_an_old_format(self, components: Components) -> bool:
        job = self._job(self._added[-1:], targets.ADDED, {}, may_name_files=True)
        if not ((found := components.stores.find(job)) and found.entry.is_old):
            return False
        from kcache.store.old_formats import faults

        return faults.accepts_link_input(found.entry) and bool(components.resolver.find(job))


def answer(entry: Entry) -> Iterator[Field]:
    yield AnswerTag.STATUS, SUCCESS
    for kind, tag in _GETTERS.items():
        if (data := entry.files.get(kind)) is not None:
            # The entry notes how many bytes the getter writes, if that is not the output's size.
            noted = entry.files.get(f"{kind} written")
            written = int.from_bytes(noted, "little") if noted else len(data)
            yield tag, output((data + b"\0")[:written], len(data))
        elif status := entry.files.get(f"{kind} status"):
            yield tag, output(b"", status=status)


def _added(fields: list[Field]) -> Iterator[_Added]:
    groups: list[dict[str, bytes]] = []
    for tag, data in fields:
        if tag == CallTag.KIND:
            groups.append({})
        if groups:
            groups[-1][tag] = data
    for group in groups:
        if not (kind := inputs.KINDS.get(int.from_bytes(group[CallTag.KIND], "little"))):
            raise Uncacheable(Cause.LINK_INPUT, "an input is of a kind that kcache does not know")
        name = text.decode(group[CallTag.NAME]) if CallTag.NAME in group else None
        is_file = CallTag.FILE_DATA in group
        yield _Added(kind, name, group[CallTag.FILE_DATA if is_file else CallTag.DATA], is_file)


def _folders(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(os.path.dirname, paths)))


def _holds(path: str, data: bytes) -> bool:
    try:
        return text.read_regular(path)[0] == data
    except OSError:
        return False
