"""What becomes known of a program's requests: all go to its recordings, and misses to the journal.

A program that hits and does not record imports neither.
"""

import os
import shlex
from contextlib import suppress
from typing import TYPE_CHECKING

from kcache.ipc import run_state
from kcache.model.client import Client
from kcache.model.reasons import Miss, Verdict
from kcache.model.request import Job
from kcache.store.files import Store
from kcache.util import caller

if TYPE_CHECKING:
    from kcache.inputs.recording.jsonl import Record
    from kcache.inputs.recording.writer import Recorder

_AUDIT = "`kcache run --audit -- COMMAND`"


class Reporter:
    """Never fails the program."""

    def __init__(self, store: Store, client: Client) -> None:
        self._store = store
        self._client = client
        self._recorders: dict[str, Recorder] = {}  # by path

    @property
    def is_recording(self) -> bool:
        return bool(self._recorders)

    def record_into(self, path: str) -> None:
        from kcache.inputs.recording.writer import Recorder

        self._recorders = {path: Recorder(path, self._client)} | self._recorders

    def asked(self, job: Job, verdict: Verdict) -> None:
        for recorder in self._recorders.values():
            recorder.add(job, verdict)

    def missed(self, job: Job, miss: Miss, verdict: Verdict) -> str:
        """Returns what to do about it."""
        run_state.set_flag(run_state.MISSED)
        with suppress(Exception):
            return self._missed(job, miss, verdict)
        return self._remedy("")

    def _missed(self, job: Job, miss: Miss, verdict: Verdict) -> str:
        from kcache.inputs.recording import journal, writer

        obstacle = writer.obstacle(job)
        if _size(job) > journal.MAX_SOURCE_BYTES:
            obstacle = "its source is too long for the journal"
        if obstacle:
            self.missed_for_good(job.name, miss, job.request.arch)
            return f"`kcache warm` can't build it, since {obstacle}. To store it, run {_AUDIT}."
        path = self._journal(self._record(job, verdict), miss, job.request.arch)
        return f"{self._remedy(path)}\nTo find and build all misses in one run: {_AUDIT}"

    def missed_for_good(self, name: str, miss: Miss, target: str = "") -> None:
        """Notes a miss that `warm` can't build."""
        run_state.set_flag(run_state.MISSED)
        with suppress(Exception):
            self._journal({"name": name}, miss, target)

    def _record(self, job: Job, verdict: Verdict) -> "Record":
        from kcache.inputs.recording import portable
        from kcache.inputs.recording.writer import RecordWriter

        home = "/"
        with suppress(OSError):
            home = caller.cwd()
        record = RecordWriter(self._client.profile, home, None).record(job, verdict)
        return record | ({"home": home} if portable.relative_paths(record) else {})

    def _journal(self, record: "Record", miss: Miss, target: str) -> str:
        from kcache.inputs.recording import journal

        added = journal.of_a_miss(miss, target, os.environ.get(run_state.AUDIT, ""))
        return journal.Journal(self._store).add(added | {"cupy": self._client.version} | record)

    def _remedy(self, journal: str) -> str:
        store = f"--cache-dir {shlex.quote(self._store.root)}"
        if journal.startswith(f"{self._store.base}/"):
            return f"The miss is kept in {journal}. To build it: `kcache warm --misses {store}`"
        if journal:
            return (
                f"The store can't be written, so the miss is kept in {journal}. To build it, where"
                f" the store can be written: `kcache warm {shlex.quote(journal)} {store}`"
            )
        return "There is no place to keep the miss. Record the program on such data, and warm that."


def _size(job: Job) -> int:
    """About that of its line."""
    parts = {name: _size(part) for name, part, _ in job.parts}
    inputs = (parts.get(name, len(data)) for name, data in job.request.binaries)
    return len(job.request.source) + sum(inputs)
