"""Look jobs up in the store and its layers.

An entry is fresh for a job if the job's compiler built it, and its includes still find the same
headers. If the compiler is not installed, entries from other builds of it count too.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from kcache import tools
from kcache.ipc.answer import Answer
from kcache.model.entry import Entry
from kcache.model.reasons import Origin
from kcache.model.request import Job
from kcache.store.files import Address, AnyBucket, Bucket, S, Store
from kcache.store.usage import UsageLog
from kcache.tools import clock
from kcache.tools.includes.checker import Checker
from kcache.tools.includes.replay import Freshness
from kcache.util.cached import cached
from kcache.util.errors import DamagedError, UntrustedError
from kcache.util.logs import Warnings, log

if TYPE_CHECKING:
    from kcache.model.artifact import Artifact
    from kcache.store.signing import Trust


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
        self.artifact_log = UsageLog(self.own.artifacts)
        self.checker = Checker()
        self._trusted_keys = trusted_keys
        self._warnings = warnings

    @cached
    def trust(self) -> "Trust":
        from kcache.store.signing import Trust  # which a hit needs only with trusted keys

        return Trust(self._trusted_keys)

    def __iter__(self) -> Iterator[Store]:
        return iter(self.by_root.values())

    def bucket_of(self, root: str, name: str) -> AnyBucket:
        return self.by_root[root].buckets[name]

    def flush(self) -> None:
        """Bring the indexes up to date with what this process has stored and counted."""
        self.usage_log.flush()
        self.artifact_log.flush()

    def are_empty(self) -> bool:
        return not any(os.path.isdir(f"{store.base}/entries") for store in self)

    def find(self, job: Job) -> Answer | None:
        """Return the first fresh entry for the job, or None. The store goes before its layers.

        If the job's compiler is not installed, the order is that of `_preferred_first` instead.
        """
        candidates: Iterable[tuple[Store, Entry]]
        candidates = ((store, entry) for store in self for entry in self._entries(store, job))
        if job.compiler.missing:
            candidates = self._preferred_first(candidates)
        for store, entry in candidates:
            if freshness := self.match(entry, job):
                log.debug("%s: hit %.12s in %s", job.name, entry.key, store.root)
                return Answer(entry, Origin.LAYER if store.is_layer else Origin.STORE, freshness)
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

        The entry must be one of the job's request: only its compiler, headers and time are checked.
        """
        with suppress(DamagedError):
            is_comparable = entry.includes_digest and job.compiler.matches(
                entry.tool, entry.compiler
            )
            is_usable = is_comparable and not tools.of(job).legacy_fault(entry, job)
            if is_usable and (freshness := self.checker.check(entry, job)):
                macros = self.checker.clock_macros(entry, job, freshness)
                return freshness if clock.holds(macros, entry.clock, job) else None
        return None

    def read(self, bucket: Bucket[S], address: Address) -> S | None:
        """Return the newest build that is fit to use or to pass on, or None if all are gone.

        A build is untrusted unless a trusted release lists it, if it is in a layer and there are
        trusted keys, or if it is host code that another user has put into the store. Raise
        UntrustedError for that, and otherwise as `Bucket.read` does.
        """

        def check(build: Address, stored: S) -> None:
            if bucket.is_layer and self._trusted_keys:
                self.trust.check_file(self.by_root[bucket.root], bucket.name, stored)
            elif stored.is_host_code and not bucket.is_layer:
                if bucket.holds(build, stored.file, must_be_ours=True):
                    return
                if not self._trusted_keys:
                    raise UntrustedError("it is code for the host, and another user owns it")
                self.trust.check_file(self.own, bucket.name, stored)

        return bucket.read(address, check)

    def usable(
        self,
        bucket: Bucket[S],
        addresses: Iterable[Address],
        rejected: dict[Address, Exception] | None = None,
    ) -> Iterator[S]:
        """Yield one build of each entry among these builds, whether fresh or not.

        Skip damaged, unreadable and untrusted ones with a warning, and add them to `rejected`.
        """
        by_key: dict[str, Address] = {}
        for build in addresses:
            by_key[build.key] = build.entry if build.key in by_key else build
        for address in by_key.values():
            try:
                # Another build may have taken this one's place since it was listed.
                if stored := self.read(bucket, address) or self.read(bucket, address.entry):
                    yield stored
            except (DamagedError, OSError, UntrustedError) as error:
                if self._warnings:
                    topic = "untrusted" if isinstance(error, UntrustedError) else "damaged"
                    self._warnings.once(
                        f"ignoring the entry {bucket.path(address)}: {error}", topic
                    )
                if rejected is not None:
                    rejected[address] = error

    def _entries(self, store: Store, job: Job) -> Iterator[Entry]:
        return self.usable(store, store.candidates(job.request.digest))

    def publish_artifact(self, artifact: "Artifact") -> str | None:
        """Write an artifact to the writable store. Return None, or else an error message."""
        return self._publish_all(self.own.artifacts, self.artifact_log, [artifact])

    def publish(self, entry: Entry) -> str | None:
        """Write the entry, and any that its tool derives from it, to the writable store.

        Return None on success, or else an error message.
        """
        files = (*tools.named(entry.tool).companions(entry), entry)
        return self._publish_all(self.own, self.usage_log, files)

    def _publish_all(
        self, bucket: Bucket[S], usage_log: UsageLog, files: Iterable[S]
    ) -> str | None:
        """Write files to a bucket, and note them for its index. Return None, or the first error."""
        for each in files:
            try:
                build = bucket.publish(Address.of(each), each.file)
            except OSError as error:
                return f"can't write to the store {bucket.root}: {error.strerror}"
            if len(bucket.builds(build.entry)) > 1:
                from kcache.store import builds

                builds.drop_replaced(self.own, bucket, build.entry)
            usage_log.published(build.entry)
        return None
