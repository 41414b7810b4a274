"""What becomes of one call from the C library: an answer, or a reason to leave it alone."""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from kcache.cache.resolver import Engine
from kcache.clients.fallback import Declined, Fallback
from kcache.clients.native import compiles, links, process
from kcache.clients.native.compiles import Compile
from kcache.clients.native.fields import Answered, Field, Given, texts
from kcache.clients.native.links import Link
from kcache.clients.registry import Profiles
from kcache.inputs import source_versions
from kcache.ipc.connection import Cancel
from kcache.model.client import Profile
from kcache.model.entry import Entry
from kcache.model.reasons import Bypass
from kcache.model.request import NO_FOLDER, Job, Site, content_digest
from kcache.tools import library_identity, variables
from kcache.tools import tool as tools
from kcache.tools.nvjitlink import chain
from kcache.util import caller, text
from kcache.util.errors import Cause, FrozenMissError, Uncacheable

_MOST_MAKERS = 4096


class Makers(dict[str, tuple[Job, str]]):
    """The job that made each recent output, and its kind, by the output's digest.

    With it, a recording can say how to make a link's inputs, in place of holding them.
    """

    def remember(self, job: Job, entry: Entry) -> None:
        for kind in ("", *entry.other_outputs) if not entry.refused else ():
            self[content_digest(entry.output(kind))] = job, kind
        with suppress(KeyError, RuntimeError):  # another thread is at it too
            while len(self) > _MOST_MAKERS:
                del self[next(iter(self))]


class NativeClient:
    """Serves one process, from any number of threads."""

    def __init__(self, pid: int, engine: Engine, profiles: Profiles, makers: Makers) -> None:
        self._pid = pid
        self._engine = engine
        self._profiles = profiles
        self._makers = makers
        self._known_profiles: dict[object, Profile] = {}
        self._link_files: dict[bytes, process.Files] = {}  # by handle, from one input to the next
        self._tried_links: set[bytes] = set()  # the handles whose PTX a worker has compiled

    def answer(self, call: list[Field], cancel: Cancel) -> list[Field]:
        """Empty if the real library is to compile it."""
        last, files = dict(call), self._files(call)
        client = process.client_name(files.caller)
        fallback = Fallback(self._engine, client)
        name = f"{compiles.kernel_name(call) if Given.SOURCE in last else 'kernel'}@{client}"
        if Given.SECONDS_LOST in last:
            self._engine.stores.ledger.compiled_again(float(last[Given.SECONDS_LOST]))
        try:
            result = fallback.attempt(partial(self._served, call, files, name, cancel))
        except FrozenMissError as error:
            problem = str(error).partition("\n")[0]
        else:
            if not isinstance(result, Declined):
                return result
            if links.adds_an_input(call):  # its link is counted, when that is complete
                return []
            fallback.count(result)
            try:
                fallback.permit(name, result)
                return []
            except FrozenMissError:
                problem = f"kcache is frozen, and can't store {name} ({result.reason})."
        self._engine.warnings.once(f"{problem} {client} compiles it by itself.")
        return []

    def _files(self, call: list[Field]) -> process.Files:
        """Reading a process's mappings takes longer than all else that a link's input needs."""
        last = dict(call)
        handle = last.get(Given.LINK, b"")
        known = self._link_files.pop(handle, None) if last.get(Given.CHAIN) else None
        files = known or process.files_at(self._pid, *struct.unpack("<2Q", last[Given.ADDRESSES]))
        if links.adds_an_input(call):
            self._link_files[handle] = files
        else:
            self._link_files.pop(handle, None)
        return files

    def _served(
        self, call: list[Field], files: process.Files, name: str, cancel: Cancel
    ) -> list[Field] | Declined:
        if declined := _not_understood(call):
            return declined
        tool = "nvjitlink" if Given.LINK in dict(call) else "nvrtc"
        profile = self._profile(tool, files)
        cwd = os.fsdecode(dict(call).get(Given.FOLDER, b"")) or NO_FOLDER
        known, client = source_versions.of_library(files.caller), process.client_name(files.caller)
        site = Site(cwd=cwd, stamps=known, client=client, library=profile.library)
        if tool == "nvjitlink":
            return self._link(call, Link(call, profile, site), cancel)
        work = Compile(call, profile, name, site)
        work.check_options(self._engine)
        answer = self._engine.get(work.job, cancel, work.check_entry)
        self._makers.remember(work.job, answer.entry)
        return [*work.answer(answer.entry), *_common_fields(answer.entry, not answer.miss)]

    def _profile(self, tool: str, files: process.Files) -> Profile:
        path = files.checked_library()
        values = variables.values_of(tools.named(tool).followed_variables, caller.environments())
        key = (files, values, library_identity.stamp(path))
        if key not in self._known_profiles:
            self._known_profiles[key] = self._profiles.loaded(tool, path, files.builtins)
        compiler = self._known_profiles[key].compiler
        if library_identity.release(compiler.identity) < (12,):
            raise Uncacheable(Cause.COMPILER, compiler.missing or f"{compiler.name} is too old")
        return self._known_profiles[key]

    def _link(self, call: list[Field], link: Link, cancel: Cancel) -> list[Field]:
        last = dict(call)
        handle, engine = last[Given.LINK], self._engine
        session = f"{self._pid} {handle.hex()}"
        if links.adds_an_input(call):
            earlier = last[Given.CHAIN].decode()
            verdict, was_tried = link.step(earlier, session, engine, cancel)
            if not earlier:
                self._tried_links.discard(handle)
            if was_tried:
                self._tried_links.add(handle)
            if verdict == chain.SILENT:
                return [(Answered.NEXT_CHAIN, link.chain(earlier).encode())]
            return [(Answered.SEND_ALL, b"")] if verdict == chain.NOT_OPEN else []
        was_tried = handle in self._tried_links
        self._tried_links.discard(handle)
        answer = engine.get(link.job(self._makers), cancel, link.check_entry, session)
        was_compiled = was_tried or Given.IS_LIVE in last
        if was_compiled and not answer.miss:
            engine.stores.ledger.compiled_again(answer.entry.built.seconds)
        if was_tried and not answer.miss:  # its steps were pruned, or were not shipped with it
            engine.stores.publish(answer.entry)
        is_saving = not (answer.miss or was_compiled)
        return [*links.answer(answer.entry), *_common_fields(answer.entry, is_saving)]


def _common_fields(entry: Entry, saves_time: bool) -> Iterator[Field]:
    yield Answered.STDOUT, text.encode(entry.stdout)
    yield Answered.STDERR, text.encode(entry.stderr)
    if saves_time:
        yield Answered.SECONDS_SAVED, str(entry.built.seconds).encode()


def _not_understood(call: list[Field]) -> Declined | None:
    if dict(call)[Given.FUNCTION].startswith(b"nvvm"):
        return Declined(Bypass.NVVM)
    for function in texts(call, Given.NOT_UNDERSTOOD):
        if "nvJitLinkAdd" in function and Given.SECONDS_LOST not in dict(call):
            return Declined(Bypass.OPTIONS, "nvJitLink refuses an input", Cause.FAILED_LINK)
        if not function:
            return Declined(Bypass.PRIVATE_ENTRY_POINT)
        is_callback = function.endswith("Callback")
        return Declined(Bypass.CALLBACK if is_callback else Bypass.UNKNOWN_CALL, function)
    return None
