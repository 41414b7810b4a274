"""The level above the store: what this process has loaded already."""

import copy
import re
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from kcache.clients.cupy import patches as cupy_private
from kcache.engine.engine import Pipeline
from kcache.gpu import device as devices
from kcache.gpu.module import Link, Module
from kcache.inputs import kernel as kernels
from kcache.inputs.kernel import Kernel, Recipe
from kcache.launch import supervisor as launch
from kcache.model import targets
from kcache.model.entry import Entry
from kcache.model.request import Site
from kcache.support import driver, text
from kcache.support.errors import CannotCheck, LoadError
from kcache.tools import binaries as binary
from kcache.tools.includes import Watch

_REMEMBERED = 1024  # distinct calls; a program that generates source can make any number
_PTX = re.compile(r"(?:\s|//.*\n|/\*(?s:.*?)\*/)*+\.version\s")


class _Loaded(NamedTuple):
    file: str
    source: str
    watch: Watch | None
    link: Link

    def is_fresh(self) -> bool:
        if self.file and text.read(self.file) != self.source:
            return False
        return self.watch is not None and self.watch.holds()


class Loader:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._loaded: dict[object, _Loaded] = {}
        self._locks: dict[object, threading.Lock] = {}
        self._links: weakref.WeakValueDictionary[object, Link] = weakref.WeakValueDictionary()
        self._links_lock = threading.Lock()
        self._threads = ThreadPoolExecutor(64, "kcache")  # the pool of workers is what limits them

    def submit(self, kernel: Kernel, device: Any, cwd: str) -> Future[Module]:
        # The caller's device and arguments as they are now, not as the thread would find them.
        return self._threads.submit(self.load, copy.deepcopy(kernel), devices.number(device), cwd)

    def load(self, kernel: Kernel, device: Any, cwd: str) -> Module:
        device = devices.number(device)
        rest = (kernel.defines, kernel.include, kernel.options, kernel.name_expressions)
        call = (
            kernel.source,
            repr(rest),
            *kernel.headers.items(),
            kernel.cupy_defaults,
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
                target, _ = cupy_private.current_target()
            launch.leave_mark(launch.HOOKED)
            self._pipeline.notice_upgrade()
            entry, _, watch, _, _ = self._pipeline.get(recipe.job(self._pipeline.toolchain, target))
            link = Link(entry.binary, entry.lowered_names, device, entry.key)
        with self._links_lock:
            link = self._links.setdefault((link.key, link.binary, device), link)
        return _Loaded(recipe.site.file, recipe.source, watch, link)


class TrialLoader:
    """For `verify --load`: load an entry on a GPU that it fits, and look up its kernels."""

    def __init__(self) -> None:
        self._gpus = driver.gpus()

    def __call__(self, entry: Entry) -> None:
        if not self._gpus:
            raise CannotCheck("there is no GPU here")
        if entry.inputs.request.is_relocatable:
            raise CannotCheck("it has to be linked first")
        fitting = [
            n for n, gpu in enumerate(self._gpus) if targets.runs_on(entry.arch, gpu.capability)
        ]
        if not fitting:
            raise CannotCheck(f"no GPU here runs {entry.arch}")
        try:
            devices.cupy()
        except LoadError:
            raise CannotCheck("CuPy is not installed") from None
        link = Link(entry.binary, entry.lowered_names, fitting[0])
        try:
            link.module()
            for name in binary.kernels(entry.binary):
                link.function(name)
        finally:
            link.unload()
