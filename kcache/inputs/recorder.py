"""Add the jobs that a program asks for to a recording, from any number of processes at once."""

import json
import os
from functools import partial
from typing import IO

from kcache.inputs import portable, recording
from kcache.inputs.kernel import DEFAULT_TOOL
from kcache.inputs.recording import Line
from kcache.model import targets
from kcache.model.client import Client
from kcache.model.reasons import Verdict
from kcache.model.request import NO_FOLDER, Job, Site
from kcache.support import run_link
from kcache.support.errors import KcacheError
from kcache.support.logs import Warnings
from kcache.tools import tool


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
            run_link.leave_mark(run_link.LOST_A_RECORD)

    def _add(self, job: Job, verdict: Verdict) -> None:
        if (job.request.digest, job.site, verdict) in self._jobs:
            return
        if job.compiler.tool != DEFAULT_TOOL or job.request.binaries:
            self._warnings.once(f"{job.name} is not recorded: the format can't hold such a job")
            return
        if risky := [o for o in job.request.options if not tool.of(job).is_recordable(o)]:
            self._warnings.once(f"{job.name} is not recorded: a recording may not pass {risky[0]}")
            return
        lines = [{"cupy": self._client.profile(DEFAULT_TOOL).version}, self._line(job, verdict)]
        with recording.exclusive(self._path) as file:  # this also keeps our threads apart
            self._catch_up(file)
            file.writelines(
                recording.encoded(x) for x in lines if recording.identity(x) not in self._recorded
            )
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
            self._recorded.add(recording.identity(json.loads(row)))
            self._last_read = (offset, row)
        if not file.seek(0, os.SEEK_END):
            file.write(recording.encoded(recording.HEADER))

    def _line(self, job: Job, verdict: Verdict) -> Line:
        request, site = job.request, job.site
        for option in request.options:
            if option.startswith("--pre-include=/"):
                self._warnings.once(
                    f"the recording holds an absolute path in {option}; use -I and a name"
                )
        if request.paths:
            self._warnings.once(
                "paths are inputs under -G and -lineinfo, so warm where the program will run"
            )
        has_defaults, folders = self._folders(job)
        place = partial(self._portable, is_input=bool(request.paths))
        line = {
            "name": job.name,
            "options": list(request.options),
            "emit": request.emit if request.emit != "cubin" else "",
            "arch": targets.suffix(request.arch) and f"sm_{request.arch.partition('_')[2]}",
            "name_expressions": list(request.name_expressions),
            "cupy_headers": has_defaults,
            "include": list(filter(None, map(place, folders))),
            "file": site.file and place(site.file),
            "program": self._program(job),
            "cwd": site.cwd and place(site.cwd, is_wanted=False),
            "line": site.line.startswith("/") and place(site.line),
            "line_name": not site.line.startswith("/") and site.line,
            "headers": dict(request.headers),
            "verdict": verdict is not Verdict.COMPILED and verdict,
        }
        return {key: value for key, value in line.items() if value} | {"source": request.source}

    def _folders(self, job: Job) -> tuple[bool, tuple[str, ...]]:
        """Whether the client's default folders surround the others, and those others."""
        profile, site = self._client.profile(DEFAULT_TOOL), job.site
        inner = site.search[len(profile.before) : len(site.search) - len(profile.after)]
        if site.toolkit and site.search == (*profile.before, *inner, *profile.after):
            return True, inner
        if job.request.paths:  # then the exact list is an input
            return False, site.search
        return bool(site.toolkit), site.own_folders

    def _program(self, job: Job) -> str | None:
        """The name that its caller gave a string, where that can make a difference."""
        name = job.site.name
        if name.startswith(f"{NO_FOLDER}/"):
            matters = job.request.paths or tool.of(job).needs_linking(job.request)
            return os.path.basename(name) if matters else ""
        return name and self._portable(name, bool(job.request.paths), is_wanted=False)

    def _portable(self, path: str, is_input: bool, is_wanted: bool = True) -> str | None:
        """A path that is an input must come back as the same text, if only in the same place."""
        home = os.path.dirname(self._path)
        encoded = portable.encode(path, home)
        if is_input and not (encoded and portable.decode(encoded, home) == path):
            return path
        if not encoded and is_wanted and path not in self._client.profile(DEFAULT_TOOL).folders:
            self._warnings.once(
                f"{path} is left out of the recording, being neither beside it nor in a package;"
                " if headers are there, give `kcache warm` their folder with -I"
            )
        return encoded
