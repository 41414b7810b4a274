"""Add the jobs that a program asks for to a recording, from any number of processes at once."""

import json
import os
from typing import IO

from kcache.inputs import source_versions
from kcache.inputs.recording import encoder, records
from kcache.inputs.recording.encoder import LineWriter
from kcache.inputs.recording.records import Line
from kcache.ipc import run_state
from kcache.model.client import Client
from kcache.model.reasons import Verdict
from kcache.model.request import Job, Site
from kcache.util.errors import KcacheError
from kcache.util.logs import Warnings


class Recorder:
    """Appends to a file that `tidy` has prepared."""

    def __init__(self, path: str, client: Client) -> None:
        self._path = path
        self._client = client
        self._jobs: set[tuple[str, Site, Verdict]] = set()
        self._warnings = Warnings()
        self._recorded: set[str] = set()
        self._last_read = (0, b"")  # where the last line that we saw starts, and that line

    def add(self, job: Job, verdict: Verdict) -> None:
        """Never fails the program. `kcache run` fails afterwards instead."""
        try:
            self._add(job, verdict)
        except (KcacheError, OSError, ValueError) as error:
            self._warnings.once(f"{job.name} is not recorded: {error}", "failure")
            run_state.leave_mark(run_state.LOST_A_RECORD)

    def _add(self, job: Job, verdict: Verdict) -> None:
        if (job.request.digest, job.site, verdict) in self._jobs:
            return
        if obstacle := encoder.obstacle(job):
            self._warnings.once(f"{job.name} is not recorded: {obstacle}")
            run_state.leave_mark(run_state.LEFT_OUT_A_RECORD)
            return
        writer = LineWriter(self._client.profile, os.path.dirname(self._path), self._warnings.once)
        lines = [{"cupy": self._client.version}] * (not job.site.client)
        lines.append(writer.line(source_versions.with_named_file(job), verdict))
        with records.exclusive(self._path) as file:  # this also keeps our threads apart
            self._catch_up(file)
            file.writelines(records.encoded(x) for x in lines if _news(x) not in self._recorded)
        self._jobs.add((job.request.digest, job.site, verdict))

    def _catch_up(self, file: IO[bytes]) -> None:
        offset, row = self._last_read
        file.seek(offset)
        if file.read(len(row)) != row:  # the file was tidied meanwhile, so read it all again
            file.seek(0)
        while row := file.readline():
            offset = file.tell() - len(row)
            if not row.endswith(b"\n"):  # its writer was killed
                file.truncate(offset)
                break
            if row.strip():
                self._recorded.add(_news(json.loads(row)))
            self._last_read = (offset, row)
        if not file.seek(0, os.SEEK_END):
            file.write(records.encoded(records.HEADER))


def _news(line: Line) -> str:
    """Equal for lines that say the same of the same kernel."""
    return records.identity(line) + repr([line.get(key) for key in records.NOTES])
