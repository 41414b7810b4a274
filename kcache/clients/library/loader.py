"""`kcache.load`: turn a kernel's description into a module, reusing modules already loaded."""

import copy
import re
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from kcache import tools
from kcache.clients import callers
from kcache.clients.callers import CallingModule
from kcache.clients.components import Components
from kcache.clients.library import cupy_modules
from kcache.clients.library import device as devices
from kcache.clients.library.module import Module, SharedModule
from kcache.inputs import kernel as kernels
from kcache.inputs.kernel import Kernel, KernelSpec
from kcache.model.request import Job
from kcache.tools.includes.headers import Freshness
from kcache.tools.source_paths import relocated
from kcache.util import signals, text
from kcache.util.errors import InternalError, NoCompilerError

_REMEMBERED = 1024  # distinct calls; a program that generates source can make any number
_PTX = re.compile(r"(?:\s|//.*\n|/\*(?s:.*?)\*/)*+\.version\s")


class _Loaded(NamedTuple):
    """The result of one `load` call, and the inputs that must be unchanged to reuse it."""

    file: str
    source: str
    freshness: Freshness | None
    shared: SharedModule

    def is_fresh(self) -> bool:
        if self.file and text.read(self.file) != self.source:
            return False
        return self.freshness is not None and self.freshness.holds()


class Loader:
    """Loads kernels, and reuses a recent call's module while its file and headers are unchanged.

    Calls that come to the same cache entry on one device share a loaded module.
    """

    def __init__(self, components: Components) -> None:
        self._resolver, self._reporter = components.resolver, components.reporter
        self._profile = components.current_profile
        self._loaded: dict[object, _Loaded] = {}
        self._locks: dict[object, threading.Lock] = {}
        self._modules: weakref.WeakValueDictionary[object, SharedModule] = (
            weakref.WeakValueDictionary()
        )
        self._modules_lock = threading.Lock()
        self._threads = ThreadPoolExecutor(64, "kcache")  # the service limits the compiles

    def submit(self, kernel: Kernel, device: Any, cwd: str) -> Future[Module]:
        # Capture the arguments, device and calling module now, since the thread runs later.
        captured = (copy.deepcopy(kernel), devices.number(device), cwd, callers.nearest())
        return self._threads.submit(self.load, *captured)

    def load(
        self, kernel: Kernel, device: Any, cwd: str, caller: CallingModule | None = None
    ) -> Module:
        device = devices.number(device)
        rest = (kernel.defines, kernel.include, kernel.options, kernel.name_expressions)
        call = (
            kernel.source,
            repr(rest),
            *kernel.headers.items(),
            kernel.cupy_defaults,
            kernel.backend,
            device,
            cwd,
        )
        with self._locks.setdefault(call, threading.Lock()):
            known = self._loaded.get(call)
            if known is None or not known.is_fresh():
                spec, caller = kernels.read(kernel, cwd), caller or callers.nearest()
                known = self._loaded[call] = self._from_store(spec, device, caller)
                for oldest in list(self._locks)[:-_REMEMBERED]:
                    self._loaded.pop(oldest, None)
                    self._locks.pop(oldest, None)
        return Module(known.shared)

    def _from_store(self, spec: KernelSpec, device: int, caller: CallingModule) -> _Loaded:
        """Look up or compile the kernel for `device`. PTX text is used as it is."""
        if _PTX.match(spec.source):
            shared = SharedModule(text.encode(spec.source), {}, device)
            freshness: Freshness | None = Freshness({})
        else:
            with devices.current(device), devices.translated("can't tell the device's target"):
                target, _ = cupy_modules.current_target()
            self._reporter.client_started()
            job = spec.job(self._profile, target).with_versions(*caller.versions)
            entry, _, freshness, _, _ = signals.shielded(partial(self._resolver.get, job))
            if entry.failed:
                raise entry.compile_error(
                    job.name, relocated(entry.log, entry.built.context, job.context)
                )
            if entry.clock_macros and not entry.clock.is_fixed:
                freshness = None
            shared = SharedModule(entry.binary, entry.lowered_names, device, entry.key)
            shared.is_relocatable = tools.of(job).needs_linking(job.request)
            if shared.is_relocatable and entry.emit == "cubin":
                shared.linked = signals.shielded(partial(self._linked, spec, job, entry.binary))
        with self._modules_lock:
            shared = self._modules.setdefault((shared.key, shared.binary, device), shared)
        return _Loaded(spec.context.file, spec.source, freshness, shared)

    def _linked(self, spec: KernelSpec, job: Job, binary: bytes) -> bytes:
        """Link relocatable code with nvJitLink. Return b"" to leave the link to the driver."""
        shared = spec.linked(spec.profile(self._profile)).job(self._profile, job.request.arch)
        with suppress(InternalError, NoCompilerError):
            if entry := self._resolver.get_link(shared.with_inputs({"0": binary})):
                return entry.binary
        return b""
