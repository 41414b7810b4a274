"""What becomes of one call from the C library: an answer, or a reason to leave it alone."""

import logging
import struct
from contextlib import suppress

from kcache.clients.fallback import Declined, Fallback
from kcache.clients.native import compiles, process
from kcache.clients.native.compiles import Compile
from kcache.clients.native.fields import Field
from kcache.clients.native.links import Link
from kcache.clients.profiles import Profiles
from kcache.engine.engine import Engine
from kcache.inputs import stamps
from kcache.model.entry import Entry
from kcache.model.reasons import Bypass
from kcache.model.request import NO_FOLDER, Job, Site, content_digest
from kcache.service.connection import Cancel
from kcache.support import text
from kcache.support.errors import FrozenMissError, KcacheError, UsageError
from kcache.tools import library_identity

log = logging.getLogger("kcache")

_MOST_MAKERS = 4096


class NativeClient:
    """Serves every process that shares a desk, from any number of threads."""

    def __init__(self, engine: Engine, profiles: Profiles) -> None:
        # So that a recording can say how to make a link's inputs, in place of holding them.
        self.makers: dict[str, tuple[Job, str]] = {}
        self._engine = engine
        self._profiles = profiles

    def answer(self, pid: int, call: list[Field], cancel: Cancel) -> list[Field]:
        """Empty if the real library is to compile it."""
        last = dict(call)
        library, caller, problem = "", "", None
        try:
            library, caller = process.files_at(pid, *struct.unpack("<2Q", last["a"]))
        except KcacheError as error:
            problem = error
        client = process.client_name(caller)
        fallback = Fallback(self._engine, client)
        name = f"{compiles.kernel_name(call) if 's' in last else 'kernel'}@{client}"

        def work() -> list[Field] | Declined:
            if problem:
                raise problem
            return _not_understood(call) or self._served(call, library, caller, name, cancel)

        try:
            if not isinstance(result := fallback.attempt(work), Declined):
                return result
            fallback.count(result.reason)
            fallback.permit(name, result)
        except FrozenMissError as error:
            if client == "cupy" and last["f"] == b"nvrtcCompileProgram":  # as under the drop-in
                said = text.encode(str(error))
                return [("S", compiles.COMPILATION_ERROR), ("L", b"\0%s\0" % said)]
            self._engine.warnings.once(str(error).partition("\n")[0] + " It is compiled anyway.")
        return []

    def _served(
        self, call: list[Field], library: str, caller: str, name: str, cancel: Cancel
    ) -> list[Field]:
        last, client = dict(call), name.rpartition("@")[2]
        is_link = b"nvJitLink" in last["f"]
        profile = self._profiles.loaded("nvjitlink" if is_link else "nvrtc", library)
        if library_identity.release(profile.compiler.identity) < (12,):
            raise UsageError(profile.compiler.missing or f"{profile.compiler.name} is too old")
        cwd = text.to_path(text.decode(last.get("c", b""))) or NO_FOLDER
        site = Site(
            cwd=cwd, stamps=stamps.of_library(caller), client=client, library=profile.library
        )
        work = (
            Link(call, profile, client, site, self.makers)
            if is_link
            else Compile(call, profile, name, site)
        )
        work.check_options(self._engine)
        entry = self._engine.get(work.job, cancel).entry
        self._remember(work.job, entry)
        return list(work.answer(entry))

    def _remember(self, job: Job, entry: Entry) -> None:
        for kind in ("", *entry.other_outputs) if not entry.refused else ():
            self.makers[content_digest(entry.output(kind))] = job, kind
        with suppress(KeyError, RuntimeError):  # another thread is at it too
            while len(self.makers) > _MOST_MAKERS:
                del self.makers[next(iter(self.makers))]


def _not_understood(call: list[Field]) -> Declined | None:
    if dict(call)["f"].startswith(b"nvvm"):
        return Declined(Bypass.NVVM)
    for function in (text.decode(data) for letter, data in call if letter == "y"):
        if not function:
            return Declined(Bypass.PRIVATE_ENTRY_POINT)
        is_callback = function.endswith("Callback")
        return Declined(Bypass.CALLBACK if is_callback else Bypass.UNKNOWN_CALL, function)
    return None
