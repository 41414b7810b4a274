"""The one way from a job to an entry: look up, lock, compile, publish."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

from kcache.clients.cupy import installation as toolchain
from kcache.engine import explain
from kcache.model.entry import Entry
from kcache.model.request import Job, Site
from kcache.store import ledger
from kcache.store.files import Address, Store
from kcache.support.errors import DamagedError, FrozenMissError
from kcache.support.settings import Settings
from kcache.tools.includes import Checker, Watch
from kcache.tools.nvrtc import leading_includes as pch
from kcache.tools.nvrtc.doubts import Doubts

if TYPE_CHECKING:
    from kcache.service.pool import Pool

log = logging.getLogger("kcache")

_RELATIVES = 24  # how many earlier builds are compared to explain a miss
_JUST_BUILT_SECONDS = 1
_HEAD_START_SECONDS = 0.05


class Remote(Protocol):
    def entries(self, request: str) -> Iterator[Entry]:
        """The checked entries of a request. Never raises, and never waits long."""


class Answer(NamedTuple):
    entry: Entry
    origin: str  # store, layer, remote or compiler
    watch: Watch | None  # None if it is out of date already
    reason: str | None = None  # why it was compiled
    unstored: str | None = None  # why it is in no store


class Miss(NamedTuple):
    kind: str
    reason: str
    seconds: float = 0  # what the same source took to compile before, if it ever was


class Pipeline:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = Store(settings.dir)
        layers = dict.fromkeys(path for path in settings.layers if path != settings.dir)
        self.stores = {self.store.root: self.store} | {p: Store(p, is_layer=True) for p in layers}
        self.ledger = ledger.Ledger(self.store)
        self.checker = Checker()
        self.doubts = Doubts()
        self.keeps_toolchain = False  # CuPy goes on with the NVRTC that it has loaded
        self.on_request: Callable[[Job], None] | None = None
        self.remote: Remote | None = None
        self.read_ahead: dict[Address, Entry] = {}  # each spares one reading of its file
        self._warned: set[str] = set()
        self._groups_seen: set[str] = set()
        self._own_build_time = 0.0
        self._is_following = False  # the last kernel had just been built by another process
        self._pool: Pool | None = None
        self._start_afresh()
        after_fork = weakref.WeakMethod(self._start_afresh)
        os.register_at_fork(after_in_child=lambda: (method := after_fork()) and method())

    def _start_afresh(self) -> None:
        """Also in a forked child, to which the parent's threads, locks and workers are no use."""
        self._lock = threading.Lock()
        if self._pool:
            self._pool.forget()
        self._pool = None

    def stop_workers(self) -> None:
        """Takes none of this object's locks: the garbage collector calls it, on any thread."""
        pool, self._pool = self._pool, None
        if pool:
            pool.close()

    def close(self) -> None:
        self.stop_workers()
        self.ledger.flush()

    @cached_property
    def toolchain(self) -> toolchain.Toolchain:
        return toolchain.find()

    def notice_upgrade(self) -> None:
        """Go on with the NVRTC that is installed now, if that is another."""
        if self.toolchain.is_replaced and not self.keeps_toolchain:
            self.toolchain, self.checker = toolchain.find(afresh=True), Checker()
            self.stop_workers()

    def new_pool(self, slots: int | None = None) -> "Pool":
        from kcache.service.pool import Pool

        return Pool(self.toolchain, self.settings.timeout, slots)

    def get(self, job: Job) -> Answer:
        """For a running program, which gets its kernel whatever is wrong with the store."""
        answer = self.find(job) or self.fetch(job)
        if not answer:
            if self.settings.frozen:
                self.ledger.count(f"{ledger.MISS}frozen")
                raise FrozenMissError(
                    f"kcache is frozen, and {job.name} for {job.request.arch} is not in"
                    f" {self.store.root}: {self.explain(job).reason}. Build it with `kcache warm`."
                )
            if self._is_following and self.settings.pch:
                time.sleep(_HEAD_START_SECONDS)  # for that process, which has the headers
            answer = self.build(job, self._compile_on_demand)
        built, now = answer.entry.built.time, time.time()
        if answer.origin == "compiler":
            self._own_build_time = built
        self._is_following = max(self._own_build_time, now - _JUST_BUILT_SECONDS) < built <= now
        if self.on_request:  # only now, or a kernel that never compiles would spoil a recording
            self.on_request(job)
        if answer.unstored:
            self.warn_once(
                "unstored", f"{answer.unstored}; kernels will be compiled again next time"
            )
        return answer

    def _compile_on_demand(self, job: Job) -> Entry:
        """Headers are precompiled if they are likely to come again, or else once they have."""
        with self._lock:
            pool = self._pool = self._pool or self.new_pool()
            group = pch.group(job) if self.settings.pch else ""
            pays = bool(group) and (group in self._groups_seen or pch.has_siblings(job))
            self._groups_seen.add(group)
        return pool.compile(job, pays)

    def find(self, job: Job, count: bool = True) -> Answer | None:
        """Look in the store, then in the layers."""
        for store in self.stores.values():
            for entry in self._entries(store, job):
                if watch := self.match(entry, job):
                    if count:
                        self.ledger.used(entry, job.site)
                    log.debug("%s: hit %.12s in %s", job.name, entry.key, store.root)
                    return Answer(entry, "layer" if store.is_layer else "store", watch)
        log.debug("%s: request %.12s has no fresh entry", job.name, job.request.digest)
        return None

    def fetch(self, job: Job) -> Answer | None:
        for entry in self.remote.entries(job.request.digest) if self.remote else ():
            if watch := self.match(entry, job):
                log.debug("%s: fetched %.12s", job.name, entry.key)
                unstored = self.publish(entry)
                self.ledger.used(entry, job.site)
                return Answer(entry, "remote", watch, unstored=unstored)
        return None

    def match(self, entry: Entry, job: Job) -> Watch | None:
        """The freshness check that every entry passes, wherever it comes from."""
        with suppress(DamagedError):
            if entry.compiler == self.toolchain.compiler and not self.doubts.about(entry, job):
                return self.includes_hold(entry, job.site)
        return None

    def includes_hold(self, entry: Entry, site: Site) -> Watch | None:
        with suppress(DamagedError):
            return self.checker.check(entry.includes_digest, lambda: entry.inputs.includes, site)
        return None

    def build(self, job: Job, compiler: Callable[[Job], Entry], miss: Miss | None = None) -> Answer:
        with self.store.lock(job.request.digest, self.settings.timeout + 5):
            if answer := self.find(job):
                return answer
            miss = miss or self.explain(job)
            log.info("%s: compiling for %s: %s", job.name, job.request.arch, miss.reason)
            self.ledger.count(ledger.MISS + miss.kind)
            entry = compiler(job)
            if not entry.includes_digest:
                problem = f"can't tell which headers {job.name} was compiled from"
                return Answer(
                    entry, "compiler", None, miss.reason, f"{problem} (see `kcache doctor`)"
                )
            unstored = self.publish(entry)
        self.ledger.used(entry, job.site, hit=False)
        return Answer(entry, "compiler", self.match(entry, job), miss.reason, unstored)

    def publish(self, entry: Entry) -> str | None:
        """Returns what went wrong, if anything did."""
        address = Address(entry.request_digest, entry.key)
        try:
            self.store.publish(address, entry.file)
        except OSError as error:
            return f"can't write to the store {self.store.root}: {error.strerror}"
        self.ledger.published(address)
        return None

    def explain(self, job: Job) -> Miss:
        damaged: list[Address] = []
        own = [e for store in self.stores.values() for e in self._entries(store, job, damaged)]
        if damaged:
            return Miss("damaged", f"entry {damaged[0].key[:12]} was damaged")
        entries, changes = own[:_RELATIVES] or list(self._relatives(job)), []
        with suppress(DamagedError):
            changes = explain.nearest(entries, job, self.toolchain.compiler, self.checker)
        source = job.request.source_digest
        seconds = next((e.built.seconds for e in entries if e.source_digest == source), 0)
        return Miss(changes[0].kind if changes else explain.NEW, explain.reason(changes), seconds)

    def _relatives(self, job: Job) -> Iterator[Entry]:
        """Earlier builds of the same text or file, or of the same name if there is no file."""
        from kcache.store.index import Index, equal

        same_text = equal("source", job.request.source_digest)
        same_place = equal("file", job.site.file) if job.site.file else equal("name", job.name)
        same_target = equal("arch", job.request.arch)
        for store in self.stores.values():
            with Index(store, as_is=True) as index:
                rows = [*index.rows(same_text, "built", True, _RELATIVES)]
                rows += index.rows(same_place & same_target, "built", True, _RELATIVES)
                rows = rows or [*index.rows(same_place, "built", True, 1)]
            for address in dict.fromkeys(row.address for row in rows):
                with suppress(OSError, DamagedError):
                    if entry := store.read(address):
                        yield entry

    def _entries(
        self, store: Store, job: Job, damaged: list[Address] | None = None
    ) -> Iterator[Entry]:
        for address in store.candidates(job.request.digest):
            try:
                if entry := self.read_ahead.pop(address, None) or store.read(address):
                    yield entry
            except (DamagedError, OSError) as error:
                self.warn_once("damaged", f"ignoring the entry {store.path(address)}: {error}")
                if damaged is not None:
                    damaged.append(address)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)
