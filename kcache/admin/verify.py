"""`verify`: the store's own checks, and on request a second compile or a load of each entry."""

import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from kcache.admin import catalog
from kcache.engine.engine import Pipeline
from kcache.model.entry import Entry
from kcache.model.request import Job
from kcache.service.pool import Pool
from kcache.store import integrity as verify
from kcache.store import pins
from kcache.store.files import Address
from kcache.store.index import Index
from kcache.store.integrity import Problem
from kcache.support import text
from kcache.support.errors import (
    CannotCheck,
    CompileError,
    KernelNotFoundError,
    LoadError,
    NoCompilerError,
)
from kcache.tools import binaries as binary


@dataclass
class Verified:
    checked: int = 0
    rebuilt: int = 0
    loaded: int = 0
    problems: list[Problem] = field(default_factory=list)
    unchecked: Counter[str] = field(default_factory=Counter)  # entries, by reason

    short_pins: dict[str, int] = field(default_factory=dict)  # entries that each lacks

    @property
    def repaired(self) -> int:
        return sum(problem.repaired for problem in self.problems)


class Audit:
    def __init__(
        self, pipeline: Pipeline, repair: bool, load: Callable[[Entry], None] | None
    ) -> None:
        self._pipeline = pipeline
        self._repair = repair
        self._load = load
        self._result = Verified()
        self._rebuilds: list[tuple[Entry, Future[Entry]]] = []

    def run(self, rebuild: bool) -> Verified:
        result = self._result
        with ExitStack() as stack, Index(self._pipeline.store) as index:
            start_rebuild = self._rebuilder(stack) if rebuild else None

            def visit(entry: Entry) -> None:
                result.checked += 1
                if self._load:
                    self._try_load(self._load, entry)
                if start_rebuild:
                    self._rebuilds.append((entry, start_rebuild(entry)))
                    self._collect(leave=256)

            for problem in verify.check(index, self._repair, visit):
                result.checked += problem.problem.startswith(("damaged:", "unreadable:"))
                result.problems.append(problem)
            self._collect(leave=0)
        if pinned := pins.read_all(self._pipeline.store):
            stored = {row.key for row in catalog.rows(self._pipeline, None, (), "name")}
            result.short_pins = {
                n: len(p.keys - stored) for n, p in pinned.items() if p.keys - stored
            }
        return result

    def _rebuilder(self, stack: ExitStack) -> Callable[[Entry], Future[Entry]]:
        threads = ThreadPoolExecutor(64)  # the pool is what limits them
        stack.callback(threads.shutdown, cancel_futures=True)
        try:
            pool: Pool | None = stack.enter_context(closing(self._pipeline.new_pool()))
        except NoCompilerError:
            pool = None
        return lambda entry: threads.submit(self._rebuild, pool, entry)

    def _rebuild(self, pool: Pool | None, entry: Entry) -> Entry:
        """A plain compile of the stored texts, with this environment's toolkit headers."""
        if pool is None:
            raise CannotCheck("there is no NVRTC here")
        toolchain = self._pipeline.toolchain
        site = toolchain.moved_here(entry.built.site)
        if entry.compiler != toolchain.compiler:
            raise CannotCheck(f"built by {entry.compiler.partition(' (')[0]}, another compiler")
        request, includes, copies = entry.inputs
        job = Job(request, site, entry.name)
        if self._pipeline.doubts.about(entry, job):
            raise CannotCheck("kcache 0.1.0 may have got it wrong, so it is never used")
        with tempfile.TemporaryDirectory(prefix="kcache-verify-") as folder:
            stand_ins = {}
            for number, copy in copies.items():
                stand_ins[copy.path] = f"{folder}/{includes.headers[number].twin:d}"
                with open(stand_ins[copy.path], "wb") as file:
                    file.write(text.encode(copy.text))
            replay = self._pipeline.checker.replay(site, stand_ins)
            if any(replay.mismatches(includes)):
                raise CannotCheck("the toolkit's headers here differ")
            again = pool.compile(job, stand_ins=stand_ins)
        if not binary.same_code(again.binary, entry.binary):
            if entry.emit == "ltoir":
                raise CannotCheck("LTO IR differs from one compile to the next")
            moved = set(entry.built.site.toolkit) - set(site.toolkit)
            if any(binary.holds_text(entry.binary, folder) for folder in moved):
                raise CannotCheck("it holds paths of the toolkit, which is elsewhere here")
        return again

    def _collect(self, leave: int) -> None:
        while len(self._rebuilds) > leave:
            entry, future = self._rebuilds.pop(0)
            try:
                again = future.result()
            except CannotCheck as reason:
                self._result.unchecked[f"not rebuilt: {reason}"] += 1
            except CompileError as error:
                self._found(entry, f"does not compile again: {error}", repaired=False)
            else:
                self._result.rebuilt += 1
                if not binary.same_code(again.binary, entry.binary):
                    repaired = (
                        self._repair and self._remove(entry) and not self._pipeline.publish(again)
                    )
                    self._found(entry, "compiling it again gives other code", repaired)

    def _try_load(self, load: Callable[[Entry], None], entry: Entry) -> None:
        try:
            load(entry)
            self._result.loaded += 1
        except CannotCheck as reason:
            self._result.unchecked[f"not loaded: {reason}"] += 1
        except (LoadError, KernelNotFoundError) as error:
            # Not removed by a repair: the fault may as well be this machine's driver.
            self._found(entry, str(error), repaired=False)

    def _remove(self, entry: Entry) -> bool:
        return self._pipeline.store.remove(Address(entry.request_digest, entry.key))

    def _found(self, entry: Entry, problem: str, repaired: bool) -> None:
        self._result.problems.append(Problem(entry.key, entry.name, problem, repaired))
