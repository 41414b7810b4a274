"""`kcache.load`: from a kernel's description to a module, by way of what is loaded already."""

import copy
import re
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from kcache.cache.resolver import Engine
from kcache.clients import callers
from kcache.clients.library import cupy_modules
from kcache.clients.library import device as devices
from kcache.clients.library.module import Link, Module
from kcache.inputs import kernel as kernels
from kcache.inputs.kernel import Kernel, Recipe
from kcache.ipc import run_state
from kcache.model.client import FindProfile
from kcache.model.request import Job, Site
from kcache.tools import tool
from kcache.tools.includes.replay import Watch
from kcache.tools.source_paths import relocated
from kcache.util import signals, text
from kcache.util.errors import InternalError, NoCompilerError

_REMEMBERED = 1024  # distinct calls; a program that generates source can make any number
_PTX = re.compile(r"(?:\s|//.*\n|/\*(?s:.*?)\*/)*+\.version\s")


class _Loaded(NamedTuple):
    """The result of one call, and what has to stay the same for it to hold."""

    file: str
    source: str
    watch: Watch | None
    link: Link

    def is_fresh(self) -> bool:
        if self.file and text.read(self.file) != self.source:
            return False
        return self.watch is not None and self.watch.holds()


class Loader:
    """Remembers each call, and gives equal binaries on one device one link."""

    def __init__(self, engine: Engine, profile: FindProfile) -> None:
        self._engine = engine
        self._profile = profile
        self._loaded: dict[object, _Loaded] = {}
        self._locks: dict[object, threading.Lock] = {}
        self._links: weakref.WeakValueDictionary[object, Link] = weakref.WeakValueDictionary()
        self._links_lock = threading.Lock()
        self._threads = ThreadPoolExecutor(64, "kcache")  # the service limits the compiles

    def submit(self, kernel: Kernel, device: Any, cwd: str) -> Future[Module]:
        # Taken now, since the caller may change its device or arguments before the thread runs.
        return self._threads.submit(self.load, copy.deepcopy(kernel), devices.number(device), cwd)

    def load(self, kernel: Kernel, device: Any, cwd: str) -> Module:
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
                known = self._loaded[call] = self._from_store(kernels.read(kernel, cwd), device)
                for oldest in list(self._locks)[:-_REMEMBERED]:
                    self._loaded.pop(oldest, None)
                    self._locks.pop(oldest, None)
        return Module(known.link)

    def _from_store(self, recipe: Recipe, device: int) -> _Loaded:
        if _PTX.match(recipe.source):
            link = Link(text.encode(recipe.source), {}, device)
            watch: Watch | None = Watch({}, Site())
        else:
            with devices.current(device), devices.translated("can't tell the device's target"):
                target, _ = cupy_modules.current_target()
            run_state.leave_mark(run_state.USED_KCACHE)
            job = recipe.job(self._profile, target).stamped(*callers.nearest().stamps)
            entry, _, watch, _, _ = signals.shielded(partial(self._engine.get, job))
            if entry.refused:
                raise entry.refusal(job.name, relocated(entry.log, entry.built.site, job.site))
            link = Link(entry.binary, entry.lowered_names, device, entry.key)
            link.is_relocatable = tool.of(job).needs_linking(job.request)
            if link.is_relocatable and entry.emit == "cubin":
                link.linked = signals.shielded(partial(self._linked, recipe, job, entry.binary))
        with self._links_lock:
            link = self._links.setdefault((link.key, link.binary, device), link)
        return _Loaded(recipe.site.file, recipe.source, watch, link)

    def _linked(self, recipe: Recipe, job: Job, binary: bytes) -> bytes:
        """Empty if it is left to the driver."""
        link = recipe.linked(recipe.profile(self._profile)).job(self._profile, job.request.arch)
        with suppress(InternalError, NoCompilerError):
            if entry := self._engine.get_link(link.with_inputs({"0": binary})):
                return entry.binary
        return b""
