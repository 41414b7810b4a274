"""Answer one call from the C library, or report why it is left to the real compiler."""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from kcache import tools
from kcache.clients.components import Components
from kcache.clients.fallback import Fallback
from kcache.clients.native import compiles, links, process
from kcache.clients.native.client import NativeClient, profile_of_loaded
from kcache.clients.native.compiles import CompileCall
from kcache.clients.native.fields import AnswerTag, CallTag, Field, texts
from kcache.clients.native.links import LinkCall
from kcache.inputs import source_versions
from kcache.ipc.connection import Cancel
from kcache.model.client import Profile
from kcache.model.entry import Entry
from kcache.model.reasons import Bypass, BypassReason
from kcache.model.request import NO_FOLDER, IncludeContext, Job, content_digest
from kcache.tools import library_identity, variables
from kcache.tools.nvjitlink import chain
from kcache.util import caller, text
from kcache.util.errors import Cause, FrozenMissError, Uncacheable

_MOST_PRODUCERS = 4096


class Producers(dict[str, tuple[Job, str]]):
    """Maps the digest of each recent output to its job and its kind ("" for the main output).

    This lets a recording say how to rebuild a link's inputs, instead of holding their bytes.
    """

    def remember(self, job: Job, entry: Entry) -> None:
        if not entry.failed:
            for kind, data in entry.files.items():
                self[content_digest(data)] = job, "" if kind == entry.emit else kind
        with suppress(KeyError, RuntimeError):  # another thread may be evicting too
            while len(self) > _MOST_PRODUCERS:
                del self[next(iter(self))]


class CallHandler:
    """Answers the calls of one process, from any number of threads."""

    def __init__(self, pid: int, components: Components, producers: Producers) -> None:
        self._pid = pid
        self.components = components
        self._producers = producers
        self._known_profiles: dict[object, Profile] = {}
        self._link_files: dict[bytes, process.Files] = {}  # by handle, for the link's next input
        self._compiled_links: set[bytes] = set()  # the handles whose PTX a worker has compiled

    def answer(self, call: list[Field], cancel: Cancel) -> list[Field]:
        """Return the answer's fields, or an empty list to leave the call to the real library.

        A miss while frozen is left to it too, with a warning.
        """
        last, files = dict(call), self._files(call)
        client = process.client_name(files.caller)
        fallback = Fallback(self.components, client)
        name = f"{compiles.kernel_name(call) if CallTag.SOURCE in last else 'kernel'}@{client}"
        if CallTag.SECONDS_LOST in last:
            self.components.reporter.compiled_again(float(last[CallTag.SECONDS_LOST]))
        try:
            result = fallback.attempt(partial(self._serve, call, files, name, cancel))
        except FrozenMissError as error:
            problem = str(error).partition("\n")[0]
        else:
            if not isinstance(result, Bypass):
                return result
            if links.adds_an_input(call):  # the bypass is counted once, when the link completes
                return []
            fallback.count(result)
            try:
                fallback.permit(name, result)
                return []
            except FrozenMissError:
                problem = f"kcache is frozen, and can't store {name} ({result.reason})."
        self.components.reporter.warnings.once(f"{problem} {client} compiles it by itself.")
        return []

    def _files(self, call: list[Field]) -> process.Files:
        """Return the paths of the compiler library that was called, and of the code that called it.

        A link's inputs share the result, since reading the process's memory map takes longer than
        all the other work for an input.
        """
        last = dict(call)
        handle = last.get(CallTag.LINK, b"")
        known = self._link_files.pop(handle, None) if last.get(CallTag.CHAIN) else None
        files = known or process.files_at(self._pid, *struct.unpack("<2Q", last[CallTag.ADDRESSES]))
        if links.adds_an_input(call):
            self._link_files[handle] = files
        else:
            self._link_files.pop(handle, None)
        return files

    def _serve(
        self, call: list[Field], files: process.Files, name: str, cancel: Cancel
    ) -> list[Field] | Bypass:
        if bypass := _not_understood(call):
            return bypass
        tool = "nvjitlink" if CallTag.LINK in dict(call) else "nvrtc"
        profile = self._profile(tool, files)
        cwd = os.fsdecode(dict(call).get(CallTag.FOLDER, b"")) or NO_FOLDER
        known, client = source_versions.of_library(files.caller), process.client_name(files.caller)
        context = IncludeContext(cwd=cwd, versions=known, client=client, library=profile.library)
        if tool == "nvjitlink":
            return self._link(call, LinkCall(call, profile, context), cancel)
        work = CompileCall(call, profile, name, context)
        work.check_options(self.components.service)
        answer = self.components.resolver.get(work.job, cancel, work.check_entry)
        self._producers.remember(work.job, answer.entry)
        return [*work.answer(answer.entry), *_common_fields(answer.entry, not answer.miss)]

    def _profile(self, tool: str, files: process.Files) -> Profile:
        path = files.checked_library()
        values = variables.assignments(tools.named(tool).followed_variables, caller.environments())
        key = (files, values, library_identity.signature(path))
        if key not in self._known_profiles:
            profile = self._known_profiles[key] = profile_of_loaded(tool, path, files.builtins)
            self.components.clients[NativeClient.name].profiles[tool, profile.library] = profile
        compiler = self._known_profiles[key].compiler
        if library_identity.release(compiler.identity) < (12,):
            raise Uncacheable(Cause.COMPILER, compiler.missing or f"{compiler.name} is too old")
        return self._known_profiles[key]

    def _link(self, call: list[Field], link: LinkCall, cancel: Cancel) -> list[Field]:
        """Answer a call that completes a link, or that adds an input to it.

        For an input, the answer is NEXT_CHAIN (hold it back from the real library), SEND_ALL (ask
        again with all inputs), or empty (give it to the real library).
        """
        last = dict(call)
        handle, components = last[CallTag.LINK], self.components
        session = f"{self._pid} {handle.hex()}"
        if links.adds_an_input(call):
            earlier = last[CallTag.CHAIN].decode()
            if not earlier:
                self._compiled_links.discard(handle)
            is_open = handle in self._compiled_links
            verdict, was_tried = link.step(earlier, session, is_open, components, cancel)
            if was_tried:
                self._compiled_links.add(handle)
            if verdict == chain.SILENT:
                return [(AnswerTag.NEXT_CHAIN, link.chain(earlier).encode())]
            return [(AnswerTag.SEND_ALL, b"")] if verdict == chain.NOT_OPEN else []
        was_tried = handle in self._compiled_links
        self._compiled_links.discard(handle)
        job = link.job(self._producers)
        answer = components.resolver.get(job, cancel, link.check_entry, session)
        was_compiled = was_tried or CallTag.IS_LIVE in last
        if was_compiled and not answer.miss:
            components.reporter.compiled_again(answer.entry.built.seconds)
        if was_tried and not answer.miss:
            # The link's step entries were pruned, or not shipped with it, so store them again.
            components.stores.publish(answer.entry)
        is_saving = not (answer.miss or was_compiled)
        return [*links.answer(answer.entry), *_common_fields(answer.entry, is_saving)]


def _common_fields(entry: Entry, saves_time: bool) -> Iterator[Field]:
    yield AnswerTag.STDOUT, text.encode(entry.stdout)
    yield AnswerTag.STDERR, text.encode(entry.stderr)
    if saves_time:
        yield AnswerTag.SECONDS_SAVED, str(entry.built.seconds).encode()


def _not_understood(call: list[Field]) -> Bypass | None:
    """Return a Bypass if the C library has marked the call as one that kcache can't serve.

    It does so for libNVVM, an unsupported function or argument, a program that it did not see being
    created, and a link input that nvJitLink refused. Otherwise return None.
    """
    if dict(call)[CallTag.FUNCTION].startswith(b"nvvm"):
        return Bypass(BypassReason.NVVM)
    for function in texts(call, CallTag.NOT_UNDERSTOOD):
        if "nvJitLinkAdd" in function and CallTag.SECONDS_LOST not in dict(call):
            return Bypass(BypassReason.OPTIONS, "nvJitLink refuses an input", Cause.FAILED_LINK)
        if not function:
            return Bypass(BypassReason.PRIVATE_ENTRY_POINT)
        is_callback = function.endswith("Callback")
        return Bypass(BypassReason.CALLBACK if is_callback else BypassReason.UNKNOWN_CALL, function)
    return None
