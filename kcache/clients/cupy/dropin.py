"""Serve an unmodified CuPy program's compiles from kcache. patches.py calls this module.

If kcache itself fails, CuPy compiles by itself. Only a frozen cache makes that an error.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from kcache import tools
from kcache.clients import callers, nvrtc_calls
from kcache.clients.callers import CallingModule
from kcache.clients.components import Components
from kcache.clients.cupy import calls
from kcache.clients.cupy.calls import CupyResult, NotStored, NvccCall
from kcache.clients.cupy.client import NVCC, NVRTC, CupyClient
from kcache.clients.fallback import Fallback
from kcache.clients.nvrtc_calls import STOP, NvrtcCall, remarks_in
from kcache.ipc import run_state
from kcache.model.client import Profile
from kcache.model.entry import Entry
from kcache.model.reasons import Bypass, BypassReason
from kcache.model.request import NO_FOLDER, UNNAMED, Job, first_kernel
from kcache.tools import variables
from kcache.tools.nvrtc import options as nvrtc_options
from kcache.tools.source_paths import relocated
from kcache.util import text
from kcache.util.errors import Cause, Uncacheable, UsageError


class DropIn:
    """Answers the patched CuPy's compiles and links, and leaves to CuPy those it can't answer."""

    def __init__(self, components: Components) -> None:
        self._components = components
        self._resolver = components.resolver
        self._client = components.clients[CupyClient.name]
        self._fallback = Fallback(components, "CuPy")
        self._followed = tools.named(NVRTC).followed_variables
        self._variables_at_start: str | None = variables.assignments(self._followed, [os.environ])

    def bypass_for(
        self, backend: str, jitify: bool, options: Sequence[str], lto: bool
    ) -> Bypass | None:
        """Return why a module with these arguments must be left to CuPy, or None."""
        if jitify or "-DCUPY_USE_JITIFY" in options:
            return Bypass(BypassReason.JITIFY)
        if backend not in (NVRTC, NVCC):
            return Bypass(BypassReason.OPTIONS, cause=Cause.COMPILER)
        try:
            parsed = tools.named(backend).parse(options).options
        except UsageError as error:
            return Bypass.of(error)
        is_wrong_output = nvrtc_options.LTO in parsed and not lto
        return Bypass(BypassReason.OPTIONS, cause=Cause.OUTPUT) if is_wrong_output else None

    def compile(self, call: NvrtcCall | NvccCall, only_if_known: bool) -> CupyResult | Bypass:
        """Return the call's result, or a Bypass if CuPy must compile it.

        Raise SourceError if the compiler rejects the kernel, and FrozenMissError for a miss while
        frozen. With `only_if_known`, raise NotStored if `_is_known` finds no entry.
        """
        work = partial(self._compile, call, callers.nearest(), only_if_known)
        if (result := self._fallback.attempt(work)) is None:
            raise NotStored
        return result

    def _compile(
        self, call: NvrtcCall | NvccCall, caller: CallingModule, only_if_known: bool
    ) -> CupyResult | None:
        name, remarks = _name(call.source, caller), None
        profile = self._client.profile(NVCC if isinstance(call, NvccCall) else NVRTC)
        if isinstance(call, NvccCall):
            job = calls.nvcc_job(call, profile, name)
        else:
            job = calls.nvrtc_job(call, profile, name)
            self._check_variables(profile)
            # The job omits overridden and dropped options, but NVRTC may warn about them.
            remarks = "" if nvrtc_options.is_verbatim(call.options) else _remarks_on(call.options)
            if remarks is None:
                raise Uncacheable(Cause.REJECTED_OPTION, "NVRTC refuses its options")
        job = job.with_versions(*caller.versions, *(profile.versions if job.is_generated else ()))
        if only_if_known and not self._is_known(job):
            return None
        if isinstance(call, NvccCall):
            entry = self._resolver.get(job, check_entry=partial(_check_nvcc_entry, job=job)).entry
            log = relocated(entry.log, entry.built.context, job.context)
        else:
            entry = self._resolver.get(
                job, check_entry=partial(nvrtc_calls.check_entry, job=job)
            ).entry
            # If CuPy named the source by a temporary path, the job has only its base name.
            named = job.context.name.startswith(NO_FOLDER) and call.name != UNNAMED
            here = job.context._replace(file=call.name) if named else job.context
            log = nvrtc_calls.log(entry.log, entry.built.context, here, remarks or "")
        for fd, written in ((1, entry.stdout), (2, entry.stderr)):
            if written:
                with suppress(OSError):
                    os.write(fd, text.encode(written))
        log = text.encode(log).decode(errors="replace")
        if entry.failed:
            raise entry.compile_error(job.name, log)
        return CupyResult(entry.binary, entry.lowered_names, log, job)

    def _check_variables(self, profile: Profile) -> None:
        """Raise Uncacheable if an environment variable that kcache tracks for NVRTC has changed.

        NVRTC may have read either value, so this keeps raising even if the variable changes back.
        """
        seen = {self._variables_at_start, profile.compiler.variables}
        if len(seen | {variables.assignments(self._followed, [os.environ])}) > 1:
            self._variables_at_start = None
            problem = f"{' or '.join(self._followed)} has changed since CuPy was imported"
            raise Uncacheable(Cause.VARIABLE, problem)

    def _is_known(self, job: Job) -> bool:
        """Return whether a store has any entry for the request, or the remote has a fresh one.

        A stale entry counts, since the copy in CuPy's own cache would be just as stale.
        """
        is_here = any(store.candidates(job.request.digest) for store in self._components.stores)
        return is_here or bool(self._resolver.fetch(job))

    def link(self, compiled: CupyResult) -> bytes | None:
        """Link compiled code with the device runtime. Return None to leave that to the driver."""

        def work() -> bytes | None:
            linker, source = self._client.profile(NVRTC).link
            job = calls.link_job(compiled, source, self._client.profile(linker))
            has_inputs = job.context.search or job.compiler.missing
            entry = self._resolver.get_link(job) if has_inputs else None
            return entry.binary if entry else None

        # The driver links PTX, since that is for a GPU which the compilers may not know.
        linked = self._fallback.attempt(work) if compiled.job.request.emit == "cubin" else None
        return linked if isinstance(linked, bytes) else None

    def may_use_own_cache(self) -> bool:
        """Return whether kcache is frozen and the folder of CuPy's own disk cache exists."""
        return self._components.settings.frozen and os.path.isdir(self._client.own_cache().folder)

    def may_do_without_nvrtc(self) -> bool:
        """Return whether a store or a remote might supply kernels on a machine with no NVRTC."""
        has_remote = bool(self._components.settings.lookup_remote)
        return has_remote or not self._components.stores.are_empty()

    def bypassed(self, bypass: Bypass) -> None:
        self._fallback.count(bypass)

    def before_stock_compile(self, source: str, bypass: Bypass) -> None:
        self._fallback.permit(_name(source, callers.nearest()), bypass)


def _check_nvcc_entry(entry: Entry, job: Job) -> None:
    if entry.failed and not all(map(tools.of(job).is_recordable, job.request.options)):
        raise Uncacheable(Cause.REJECTED_OPTION, "an option that kcache does not know may be wrong")


def _name(source: str, caller: CallingModule) -> str:
    return f"{first_kernel(source)}@{caller.name}"


def cupy_compiler() -> Any:
    # Not `from cupy.cuda import compiler`: this runs while CuPy is still being imported.
    return sys.modules["cupy.cuda.compiler"]


@functools.cache
def has_nvrtc() -> bool:
    get_version = cupy_compiler().nvrtc.getVersion
    try:
        return bool(getattr(get_version, "kcache_original", get_version)())
    except (RuntimeError, OSError, ImportError):
        return False


@functools.lru_cache(256)
def _remarks_on(options: tuple[str, ...]) -> str | None:
    """Return the warnings of CuPy's NVRTC about these options, or None if it rejects them.

    Return "" if there is no NVRTC to ask.
    """
    if not has_nvrtc():
        return ""
    nvrtc = cupy_compiler().nvrtc
    program = nvrtc.createProgram("", UNNAMED, (), ())
    try:
        with suppress(nvrtc.NVRTCError), interception_suspended():
            nvrtc.compileProgram(program, (*options, STOP))
        return remarks_in(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


@contextmanager
def interception_suspended() -> Iterator[None]:
    """In this block, have the C library pass this thread's calls straight to the real compiler."""
    if not (hook := run_state.hook_library()):
        yield
        return
    suspend = ctypes.CDLL(f"{os.path.dirname(hook)}/client.so").kcache_suspend
    suspend(1)
    try:
        yield
    finally:
        suspend(-1)
