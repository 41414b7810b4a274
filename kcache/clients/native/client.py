"""What becomes of one call from the C library: an answer, or a reason to leave it alone."""

import os
import struct
from contextlib import suppress
from functools import partial

from kcache.clients.fallback import Declined, Fallback
from kcache.clients.native import compiles, links, process
from kcache.clients.native.compiles import Compile
from kcache.clients.native.fields import Field, Given, texts
from kcache.clients.profiles import Profiles
from kcache.engine.engine import Engine
from kcache.inputs import stamps
from kcache.model.entry import Entry
from kcache.model.reasons import Bypass
from kcache.model.request import NO_FOLDER, Job, Site, content_digest
from kcache.service.connection import Cancel
from kcache.support.errors import FrozenMissError, UsageError
from kcache.tools import library_identity

_MOST_MAKERS = 4096


class NativeClient:
    """Serves every process that shares a desk, from any number of threads."""

    def __init__(self, engine: Engine, profiles: Profiles) -> None:
        # So that a recording can say how to make a link's inputs, in place of holding them.
        self._makers: dict[str, tuple[Job, str]] = {}
        self._engine = engine
        self._profiles = profiles

    def answer(self, pid: int, call: list[Field], cancel: Cancel) -> list[Field]:
        """Empty if the real library is to compile it."""
        last = dict(call)
        files = process.files_at(pid, *struct.unpack("<2Q", last[Given.ADDRESSES]))
        client = process.client_name(files.caller)
        fallback = Fallback(self._engine, client)
        name = f"{compiles.kernel_name(call) if Given.SOURCE in last else 'kernel'}@{client}"
        try:
            result = fallback.attempt(partial(self._served, call, files, name, cancel))
        except FrozenMissError as error:
            problem = str(error).partition("\n")[0]
        else:
            if not isinstance(result, Declined):
                return result
            if links.adds_an_input(call):  # its link is counted, when that is complete
                return []
            fallback.count(result.reason)
            try:
                fallback.permit(name, result)
                return []
            except FrozenMissError:
                problem = f"kcache is frozen, and can't store {name} ({result.reason})."
        self._engine.warnings.once(f"{problem} {client} compiles it by itself.")
        return []

    def _served(
        self, call: list[Field], files: process.Files, name: str, cancel: Cancel
    ) -> list[Field] | Declined:
        if declined := _not_understood(call):
            return declined
        last, client = dict(call), process.client_name(files.caller)
        tool = "nvjitlink" if b"nvJitLink" in last[Given.FUNCTION] else "nvrtc"
        profile = self._profiles.loaded(tool, files.checked_library())
        if library_identity.release(profile.compiler.identity) < (12,):
            raise UsageError(profile.compiler.missing or f"{profile.compiler.name} is too old")
        cwd = os.fsdecode(last.get(Given.FOLDER, b"")) or NO_FOLDER
        known = stamps.of_library(files.caller)
        site = Site(cwd=cwd, stamps=known, client=client, library=profile.library)
        if tool == "nvjitlink":
            link = links.job(call, profile, site, self._makers)
            return list(links.answer(self._engine.get(link, cancel).entry))
        work = Compile(call, profile, name, site)
        work.check_options(self._engine)
        entry = self._engine.get(work.job, cancel).entry
        self._remember(work.job, entry)
        return list(work.answer(entry))

    def _remember(self, job: Job, entry: Entry) -> None:
        for kind in ("", *entry.other_outputs) if not entry.refused else ():
            self._makers[content_digest(entry.output(kind))] = job, kind
        with suppress(KeyError, RuntimeError):  # another thread is at it too
            while len(self._makers) > _MOST_MAKERS:
                del self._makers[next(iter(self._makers))]


def _not_understood(call: list[Field]) -> Declined | None:
    if dict(call)[Given.FUNCTION].startswith(b"nvvm"):
        return Declined(Bypass.NVVM)
    for function in texts(call, Given.NOT_UNDERSTOOD):
        if not function:
            return Declined(Bypass.PRIVATE_ENTRY_POINT)
        is_callback = function.endswith("Callback")
        return Declined(Bypass.CALLBACK if is_callback else Bypass.UNKNOWN_CALL, function)
    return None
