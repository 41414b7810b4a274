"""Look jobs up in the store and its layers.

An entry is fresh for a job if it has the job's conditions, the job's compiler built it, and its
includes still find the same headers. If the compiler is not installed, any build of it counts.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from kcache import tools
from kcache.ipc.answer import Answer
from kcache.model.entry import BUCKET, Entry
from kcache.model.reasons import Origin
from kcache.model.request import Job
from kcache.store.files import Address, Store
from kcache.store.usage import UsageLog
from kcache.tools import clock
from kcache.tools.includes.checker import Checker
from kcache.tools.includes.headers import Freshness
from kcache.util.cached import cached
from kcache.util.errors import DamagedError, KcacheError, UntrustedError
from kcache.util.logs import Warnings, log
from kcache.util.stat_cache import StatCache

if TYPE_CHECKING:
    from kcache.store.pins import Pin
    from kcache.store.signing import Trust


def origin_of(store: Store) -> Origin:
    return Origin.LAYER if store.is_layer else Origin.STORE


class Stores:
    """The writable store and its read-only layers. A lookup needs no compiler, index or lock."""

    def __init__(
        self,
        directory: str,
        layers: Sequence[str],
        trusted_keys: Sequence[str],
        warnings: Warnings | None,
    ) -> None:
        self.own = Store(directory)
        others = {path: Store(path, is_layer=True) for path in layers if path != directory}
        self.layers = list(others.values())
        self.by_root = {directory: self.own} | others  # in the order in which they are searched
        self.usage_log = UsageLog(self.own)
        self.stat_cache = StatCache(f"{directory}/{BUCKET}")
        self.checker = Checker(self.stat_cache)
        self._trusted_keys = trusted_keys
        self._warnings = warnings

    @cached
    def trust(self) -> "Trust":
        from kcache.store.signing import Trust  # which a hit needs only with trusted keys

        return Trust(self._trusted_keys)

    def __iter__(self) -> Iterator[Store]:
        return iter(self.by_root.values())

    def are_empty(self) -> bool:
        return not any(store.has_entries() for store in self)

    def pin(self, name: str) -> "Pin":
        """Return the store's or else a layer's pin. Raise UsageError if there is none.

        A pin is not signed. So with trusted keys, raise KcacheError for a layer's pin unless a
        trusted release there has the same name and entries.
        """
        from kcache.store import pins, releases

        store, pin = pins.read(self, name)
        if store.is_layer and self.trust:
            same = (x for x in releases.kept_in(store) if (x.name, x.keys) == (name, pin.keys))
            if not any(map(self.trust.accepts, same)):
                problem = "is not that of a trusted release"
                raise KcacheError(f"the pin {name!r} of {store.root} {problem}")
        return pin

    def find(self, job: Job) -> Answer | None:
        """Return the first fresh entry for the job, or None. The store goes before its layers.

        If the job's compiler is not installed, the order is that of `_preferred_first` instead.
        """
        candidates: Iterable[tuple[Store, Entry]] = self.entries(job.request.digest)
        if job.compiler.missing:
            candidates = self._preferred_first(candidates)
        for store, entry in candidates:
            if freshness := self.match(entry, job):
                log.debug("%s: hit %.12s in %s", job.name, entry.key, store.root)
                return Answer(entry, origin_of(store), freshness)
        log.debug("%s: request %.12s has no fresh entry", job.name, job.request.digest)
        return None

    def _preferred_first(
        self, candidates: Iterable[tuple[Store, Entry]]
    ) -> list[tuple[Store, Entry]]:
        """Sort the entries newest first. If their compiler builds differ, put pinned ones first."""
        found = sorted(candidates, key=lambda candidate: -candidate[1].built.time)
        if len({entry.compiler for _, entry in found}) < 2:
            return found
        from kcache.store import pins

        pinned: set[str] = set()
        for store in self:
            with suppress(OSError):
                pinned.update(*(pin.keys for pin in pins.read_all(store).values()))
        return sorted(found, key=lambda candidate: candidate[1].key not in pinned)

    def with_link_inputs(self, job: Job) -> Job | None:
        """Return a link job with the stored binaries of its inputs filled in; any other job as is.

        Return None if an input has no fresh entry, or its entry is a compile error.
        """
        inputs = {}
        for name, part, output in job.parts:
            if not (answer := self.find(part)) or answer.entry.failed:
                return None
            inputs[name] = answer.entry.output(output)
        return job.with_inputs(inputs) if inputs else job

    def match(self, entry: Entry, job: Job) -> Freshness | None:
        """Return a `Freshness` (for cheap rechecks) if the entry is fresh for the job, else None.

        The entry must be one of the job's request, which is not compared.
        """
        # The flag decides whose files are trusted, so an entry can't be allowed to disown it.
        if entry.conditions != job.conditions or entry.is_host_code != job.is_host_code:
            return None
        with suppress(DamagedError):
            if old_fault(entry, job):
                return None
            if job.request.framework:  # whose key covers the rest
                return Freshness({})
            is_comparable = entry.includes_digest and job.compiler.matches(
                entry.tool, entry.compiler
            )
            if is_comparable and (freshness := self.checker.check(entry, job)):
                macros = clock_macros(entry, job, freshness)
                return freshness if clock.holds(macros, entry.clock, job) else None
        return None

    def read(self, store: Store, address: Address, is_streamed: bool = False) -> Entry | None:
        """Return the newest build that is fit to use or to pass on, or None if all are gone.

        A build is untrusted unless a trusted release lists it, if it is in a layer and there are
        trusted keys, or if it is host code that another user has put into the store. Raise
        UntrustedError for that, and otherwise as `Store.read` does.
        """

        def check(build: Address, entry: Entry) -> None:
            if store.is_layer and self._trusted_keys:
                self.trust.check_file(store, entry)
            elif entry.is_host_code and not store.is_layer and not store.is_ours(build, entry):
                if not self._trusted_keys:
                    raise UntrustedError("it is code for the host, and another user owns it")
                self.trust.check_file(store, entry)

        return store.read(address, check, is_streamed)

    def entries(self, request: str, ending: str = "") -> Iterator[tuple[Store, Entry]]:
        """Yield the usable entries of a request's digest whose keys end in `ending`."""
        return ((store, entry) for store in self for entry in self.usable(store, request, ending))

    def usable(
        self,
        store: Store,
        request: str,
        ending: str = "",
        rejected: dict[Address, Exception] | None = None,
    ) -> Iterator[Entry]:
        """Yield one build of each of those entries in one store, whether fresh or not.

        Skip damaged, unreadable and untrusted ones with a warning, and add them to `rejected`.
        """
        by_key: dict[str, Address] = {}
        for build in store.candidates(request):
            if build.key.endswith(ending):
                by_key[build.key] = build.entry if build.key in by_key else build
        for address in by_key.values():
            try:
                # Another build may have taken this one's place since it was listed.
                if entry := self.read(store, address) or self.read(store, address.entry):
                    yield entry
            except (DamagedError, OSError, UntrustedError) as error:
                if self._warnings:
                    topic = "untrusted" if isinstance(error, UntrustedError) else "damaged"
                    path = store.path(store.builds(address)[0])
                    self._warnings.once(f"ignoring the entry {path}: {error}", topic)
                if rejected is not None:
                    rejected[address] = error

    def publish(self, entry: Entry) -> str | None:
        """Write the entry, and any that its tool derives from it, to the writable store.

        Return None on success, or else an error message.
        """
        for each in (*tools.companions(entry), entry):
            try:
                build = self.own.publish(each)
            except OSError as error:
                return f"can't write to the store {self.own.root}: {error.strerror}"
            if sum(x.key == build.key for x in self.own.candidates(build.request)) > 1:
                from kcache.store import builds

                builds.drop_replaced(self.own, build)
            self.usage_log.published(build.entry)
        return None


def old_fault(entry: Entry, job: Job) -> str:
    """Return what may be wrong for this job in an entry of an old format, or ""."""
    if not entry.is_old:
        return ""
    from kcache.store.old_formats import faults

    return faults.fault(entry, job)


def clock_macros(entry: Entry, job: Job, freshness: Freshness) -> tuple[str, ...]:
    """Return which of `__DATE__` and `__TIME__` an entry uses, given its fresh headers."""
    if not entry.is_old:
        return entry.clock_macros
    from kcache.store.old_formats import faults

    return faults.clock_macros(entry, job, freshness)
