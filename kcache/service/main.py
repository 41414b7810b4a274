"""The service's message handler: fetch a job's entry, or else lock, compile and publish it."""

import itertools
import math
import threading
import time
from _socket import socket
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from typing import TYPE_CHECKING

from msgspec import convert

from kcache.cache.explain import comparison
from kcache.cache.lookup import Stores
from kcache.ipc.answer import Answer
from kcache.ipc.messages import Cluster, CompileOptions, Goal, MessageType, Priority
from kcache.ipc.protocol import Head
from kcache.ipc.server import TICK_SECONDS, Peer, Server
from kcache.model.client import FindProfile
from kcache.model.entry import Entry
from kcache.model.reasons import Miss, Origin
from kcache.model.request import Compiler, Job
from kcache.service.evictor import Evictor
from kcache.service.pool import Check
from kcache.service.speculation.compile_queue import CompileQueue
from kcache.service.speculation.planner import Planner
from kcache.service.workers import Workers
from kcache.store import speculative
from kcache.tools import clock
from kcache.util.caller import CallerContext, current
from kcache.util.locks import LockResult
from kcache.util.logs import log

if TYPE_CHECKING:
    from kcache.store.remote import Remote


_LOCK_GRACE_SECONDS = 5  # added to a compile's timeout, so that a lock's holder can publish
# Ranks that get a kernel at the same moment all go to the GPU at once, and spin while they wait for
# the GPU. So their replies are staggered by this step, up to this limit. The first rank then has
# the next kernel compiling before the last rank is done.
_TURN_SECONDS, _LAST_TURN_SECONDS = 0.004, 0.06


def main(listener: socket, first_client: str, find_profile: FindProfile) -> None:
    pid, token = first_client.split()
    Server(listener, Service(Workers(find_profile)), (int(pid), token)).serve()


class _Claim:
    """A request that one of the service's threads has taken on, for the others to wait on.

    Once `is_over`, `answer` is the result. It is None if the thread raised, or found that another
    process holds the request's lock.
    """

    def __init__(self, is_speculative: bool) -> None:
        self.is_speculative = is_speculative
        self.is_over = threading.Event()
        self.answer: Answer | None = None
        self.turns = itertools.count(0 if is_speculative else 1)  # staggers the waiters' replies


class Service:
    """Answers the service's messages. Clients that ask for one request at once share a compile."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(4)
        self._speculation_threads = ThreadPoolExecutor(1)
        self._flushing = threading.Lock()
        self._evictor = Evictor()
        self._stores: dict[object, Stores] = {}
        self._remotes: dict[object, Remote] = {}
        self._planners: dict[Stores, Planner] = {}
        self._claims: dict[tuple[str, str], _Claim] = {}

    def handle(
        self, message_type: MessageType, head: Head, payload: bytes, peer: Peer
    ) -> tuple[Head, bytes]:
        current.set(CallerContext(head.get("cwd", "")))
        if message_type is MessageType.GET:
            job, options = convert(head["job"], Job), convert(head["options"], CompileOptions)
            return self._get(job, options, peer)
        if message_type is MessageType.FETCH_BY_KEY:
            return self._fetch_by_key(head, convert(head["options"], CompileOptions), peer)
        cluster = Cluster(*head["cluster"]) if head.get("cluster") else None
        if message_type is MessageType.EXPECT:
            options = convert(head["options"], CompileOptions)
            self._planner(options, peer).expect(options, head["target"])
        elif message_type is MessageType.WROTE:
            options = convert(head["options"], CompileOptions)
            self._evictor.note_write(self._stores_of(options), options)
        elif message_type is MessageType.PREPARE and not head.get("wait", True):
            self._workers.preload(head["compiler"] and convert(head["compiler"], Compiler))
        elif message_type is MessageType.PREPARE:
            compiler = convert(head["compiler"], Compiler)
            features = self._workers.pool(compiler).features(peer.check, head.get("targets", ()))
            slots = self._workers.slots(compiler, cluster, peer).count
            return {"features": features, "slots": slots}, b""
        elif message_type is MessageType.RELEASE and cluster:
            self._workers.release(cluster)
        elif message_type is MessageType.LEAVE:
            for planner in list(self._planners.values()):
                planner.queue.leave(peer.pid)
            self._flush()
            self._evictor.evict()
        return {}, b""

    def clean_up(self, idle_seconds: float) -> None:
        self._workers.stop_idle(idle_seconds)
        self._evictor.evict()

    def is_busy(self) -> bool:
        return any(planner.queue.is_busy for planner in list(self._planners.values()))

    def close(self) -> None:
        for planner in list(self._planners.values()):
            planner.close()
        self._workers.close()
        self._flushing.acquire(timeout=5)  # never released, since the process is about to end

    def _flush(self) -> None:
        with self._flushing:
            for stores in list(self._stores.values()):
                stores.usage_log.flush()

    def _get(self, job: Job, options: CompileOptions, peer: Peer) -> tuple[Head, bytes]:
        stores, remote = self._stores_of(options), self._remote(options)
        planner = self._planner(options, peer) if options.speculation else None
        with planner.during(job, options) if planner else nullcontext():
            answer = self.fetch(job, options, peer.check)
            if not answer and options.goal is not Goal.FETCH:
                answer = self._build(stores, job, options, peer)
        head: Head = {"remote_failure": remote.failure if remote else ""}
        if not answer:
            return head, b""
        head |= {"origin": answer.origin, "miss": answer.miss, "unstored": answer.unstored}
        return head, answer.entry.file.read()

    def _fetch_by_key(self, head: Head, options: CompileOptions, peer: Peer) -> tuple[Head, bytes]:
        """Copy an entry from the remote into the store, and reply with it if there is one."""
        stores, remote = self._stores_of(options), self._remote(options)
        if not remote:
            return {"remote_failure": ""}, b""

        def is_wanted(key: str) -> bool:
            return key.endswith(head["ending"]) and key not in head["known"]

        files = remote.files(head["request"], peer.check, is_wanted)
        if found := next(files, None):
            self._publish(stores, found, options)
        return {"remote_failure": remote.failure}, found.file.read() if found else b""

    def _stores_of(self, options: CompileOptions) -> Stores:
        places = (options.directory, options.layers, options.trusted_keys)
        with self._lock:
            if places not in self._stores:
                # The client has met any damage already, and has warned of it.
                self._stores[places] = Stores(*places, warnings=None)
        return self._stores[places]

    def _publish(self, stores: Stores, entry: Entry, options: CompileOptions) -> str | None:
        """Store an entry. Return None on success, or else an error message."""
        problem = stores.publish(entry)
        self._evictor.note_write(stores, options)
        return problem

    def _planner(self, options: CompileOptions, peer: Peer) -> Planner:
        stores, slots = self._stores_of(options), self._workers.local_slots(peer)
        with self._lock:
            planner = self._planners.get(stores)
            if not (planner and planner.queue.enter(peer.pid)):
                queue = CompileQueue(slots, self, peer.pid)
                planner = self._planners[stores] = Planner(stores, queue)
        return planner

    def fetch(self, job: Job, options: CompileOptions, check: Check) -> Answer | None:
        """Return a fresh entry from the remote, after trying to copy it into the store.

        Return None if there is no such entry or no remote, or if `options.goal` demands a compile.
        """
        stores, remote = self._stores_of(options), self._remote(options)
        if remote and options.goal in (Goal.FETCH, Goal.BUILD):
            found: Iterable[Entry] = remote.files(job.request.digest, check)
            if job.compiler.missing:  # any compiler build will do, so prefer the newest entry
                found = sorted(found, key=lambda entry: -entry.built.time)
            for entry in found:
                if stores.match(entry, job):
                    return Answer(
                        entry, Origin.REMOTE, unstored=self._publish(stores, entry, options)
                    )
                check()
        return None

    def speculate(self, job: Job, options: CompileOptions, check: Check) -> bool:
        """Build a job speculatively, unless another thread or process is already building it.

        A link's inputs are built or awaited first. With the goal COMPILE_ONLY, which seeds a PCH,
        always compile and store nothing. Return False only if the entry should have been stored
        but could not be, which makes further speculation pointless.
        """
        stores = self._stores_of(options)
        if options.goal is Goal.COMPILE_ONLY:
            self._compile(stores, job, options, check)
            return True
        claim = self._speculate(stores, job, options, check)
        return not (claim and claim.answer and claim.answer.unstored)

    def _speculate(
        self, stores: Stores, job: Job, options: CompileOptions, check: Check
    ) -> _Claim | None:
        """Build the job, after its inputs if it is a link, unless others are building it already.

        Return the request's claim, which may be another thread's and have no answer yet. Return
        None for a link with an input that failed or was not stored.
        """
        for _, part, _ in job.parts:
            if (claim := self._speculate(stores, part, options, check)) and not claim.answer:
                _wait_for_holder(stores, part, claim, time.monotonic() + options.timeout, check)
        if not (whole := stores.with_link_inputs(job)):
            return None
        with self._claim(stores, whole, math.inf, is_speculative=True) as (claim, is_ours):
            if is_ours:
                claim.answer = self._build_locked(stores, whole, options, check)
        return claim

    def _remote(self, options: CompileOptions) -> "Remote | None":
        if not options.remote:
            return None
        from kcache.store.remote import Remote

        remote = Remote(options.remote, options.remote_timeout, self._stores_of(options).trust)
        key = (options.remote, options.remote_timeout, options.trusted_keys)
        return self._remotes.setdefault(key, remote)

    def _build(self, stores: Stores, job: Job, options: CompileOptions, peer: Peer) -> Answer:
        """Return the job's entry: compile it, or wait for the thread or process that is doing so.

        The slot is taken before the request's lock, so that no lock is held while waiting for a
        slot.
        """
        slots = self._workers.slots(job.compiler, options.cluster, peer)
        deadline = time.monotonic() + options.timeout + _LOCK_GRACE_SECONDS
        if options.goal is Goal.COMPILE_ONLY:
            with slots.take(options.priority, peer.check):
                return Answer(self._compile(stores, job, options, peer.check), Origin.COMPILER)
        while True:
            claim = self._claims.get((stores.own.root, job.request.digest))
            if claim is None or time.monotonic() > deadline:
                with (
                    slots.take(options.priority, peer.check, options.slots),
                    self._claim(stores, job, deadline) as (claim, is_ours),
                ):
                    if is_ours:
                        claim.answer = self._build_locked(stores, job, options, peer.check)
                        return claim.answer
            with slots.awaiting_speculation() if claim.is_speculative else nullcontext():
                answer = _wait_for_holder(stores, job, claim, deadline, peer.check)
            if answer and options.goal is Goal.BUILD:
                return answer

    @contextmanager
    def _claim(
        self, stores: Stores, job: Job, deadline: float, is_speculative: bool = False
    ) -> Iterator[tuple[_Claim, bool]]:
        """Try to claim the request against other threads and processes, without waiting.

        Yield (our claim, True) if the caller is to compile, or else (the claim to wait on, False).
        Past `deadline`, on the monotonic clock, another holder counts as stuck and is ignored.
        """
        key, ours = (stores.own.root, job.request.digest), _Claim(is_speculative)
        is_overdue = time.monotonic() > deadline
        if (claim := self._claims.setdefault(key, ours)) is not ours:
            yield (ours, True) if is_overdue else (claim, False)
            return
        try:
            with stores.own.lock(job.request.digest, 0) as hold:
                yield ours, hold is not LockResult.BUSY or is_overdue
        finally:
            del self._claims[key]
            ours.is_over.set()

    def _build_locked(
        self, stores: Stores, job: Job, options: CompileOptions, check: Check
    ) -> Answer:
        """Compile and store a claimed job. With the goal BUILD, prefer an entry stored meanwhile.

        An entry whose headers could not be traced is not stored, nor is a compile error unless
        `options.stores_errors`.
        """
        if options.goal is Goal.BUILD and (answer := stores.find(job)):
            return answer
        # The explanation reads earlier entries, so it is worked out while the compiler runs.
        is_speculative = options.priority is Priority.SPECULATIVE
        threads = self._speculation_threads if is_speculative else self._threads
        explaining = threads.submit(copy_context().run, _explain_and_count, stores, job, options)
        try:
            entry = self._compile(stores, job, options, check)
        finally:
            miss = explaining.result()
        check()  # nothing may be written to the store once the program has ended
        stores.usage_log.compiled(entry.built.seconds)
        if entry.failed and not (options.stores_errors and entry.includes_digest):
            return Answer(entry, Origin.COMPILER, None, miss)
        if clock.is_fleeting(entry) and options.priority is not Priority.BATCH:
            return Answer(entry, Origin.COMPILER, None, miss)  # or each run would add an entry
        if entry.built.speculative and entry.includes_digest:
            speculative.write_note(stores.own, job.request.digest, miss)
            stores.usage_log.speculated(was_used=False)
        untracked = f"can't tell which headers {job.name} was compiled from (see `kcache doctor`)"
        unstored = self._publish(stores, entry, options) if entry.includes_digest else untracked
        return Answer(entry, Origin.COMPILER, None, miss, unstored)

    def _compile(self, stores: Stores, job: Job, options: CompileOptions, check: Check) -> Entry:
        job = clock.stamped(job)

        def differences(entry: Entry) -> str:
            if stores.match(entry, job):
                return ""
            return comparison.summary(comparison.changes(entry, job, stores.checker))

        return self._workers.compile(job, options, check, differences)


def _explain_and_count(stores: Stores, job: Job, options: CompileOptions) -> Miss:
    """Log and return why the job missed. Count the miss, unless a rebuild or speculative."""
    from kcache.cache.explain import nearest  # late, so that the compiler can load sooner

    if not options.miss and options.priority is Priority.PROGRAM:
        stores.usage_log.flush_periodically()  # index recent builds, to compare with them
    miss = options.miss or nearest.explain_miss(stores, job, diffs=True)
    log.info("%s: compiling for %s: %s", job.name, job.request.arch, miss.explanation)
    if options.goal is Goal.BUILD and options.priority is not Priority.SPECULATIVE:
        stores.usage_log.missed(miss.kind, job.context.client)
    return miss


def _wait_for_holder(
    stores: Stores, job: Job, claim: _Claim, deadline: float, check: Check
) -> Answer | None:
    """Wait until another thread or process is done with the request, or until `deadline`.

    Return a fresh entry, or None if there is still none.
    """
    while not claim.is_over.wait(5 * TICK_SECONDS) and time.monotonic() < deadline:
        check()
    made = claim.answer  # use this if possible, since storing it may have failed
    if made and not made.entry.failed and stores.match(made.entry, job):
        time.sleep(min(next(claim.turns) * _TURN_SECONDS, _LAST_TURN_SECONDS))
        origin = Origin.STORE if made.origin is Origin.COMPILER else made.origin
        return Answer(made.entry, origin, unstored=made.unstored)
    while time.monotonic() < deadline:
        with stores.own.lock(job.request.digest, TICK_SECONDS) as hold:
            if hold is not LockResult.BUSY:
                break
        check()
    return stores.find(job)
