"""A call to nvrtcCompileProgram as a job, and the job's entry as the getters would give it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from kcache.clients import nvrtc_calls
from kcache.clients.native.fields import SUCCESS, Answered, Field, Given, texts
from kcache.clients.nvrtc_calls import STOP, NvrtcCall
from kcache.engine.engine import Engine
from kcache.inputs.naming import first_kernel
from kcache.model import targets
from kcache.model.client import Profile
from kcache.model.entry import Entry
from kcache.model.request import Compiler, Job, Request, Site
from kcache.service.connection import Cancel
from kcache.support import text
from kcache.support.errors import UnknownTargetError, UsageError
from kcache.tools.binaries import holds_text
from kcache.tools.nvrtc import options

_COMPILATION_ERROR = b"\x06"
_GETTERS = {"ltoir": Answered.LTO_IR, "ptx": Answered.PTX}

# The caller's own precompiled headers, outputs that have no getter here, and a blank.
_NOT_UNDERSTOOD = r"\s*--?(?![DUI])([\w-]*(pch|tile)|gen-opt-lto)|\s*$"


def kernel_name(fields: list[Field]) -> str:
    for expression in texts(fields, Given.EXPRESSION):
        if (name := re.sub(r".*::|^&", "", expression.partition("<")[0])).isidentifier():
            return name
    return first_kernel("".join(texts(fields, Given.SOURCE)))


class Compile:
    """Raises UsageError for a call that is best left to the real library."""

    def __init__(self, fields: list[Field], profile: Profile, name: str, site: Site) -> None:
        """`site` has the caller's folder, and says which client it is."""
        self._options = given = tuple(texts(fields, Given.OPTION))
        parsed, names = options.parse(given), texts(fields, Given.HEADER_NAME)
        if odd := [option for option in given if re.match(_NOT_UNDERSTOOD, option)]:
            raise UsageError(f"kcache does not follow the option {odd[0]!r}")
        if len(set(names)) < len(names):
            raise UsageError("two of its headers have one name")
        is_real = bool(parsed.targets) and targets.combined(parsed.targets).startswith("sm_")
        emit = "ltoir" if options.LTO in parsed.options else targets.BOTH if is_real else "ptx"
        source, program = ("".join(texts(fields, each)) for each in (Given.SOURCE, Given.NAME))
        if "__BASE_FILE__" in source:
            raise UsageError("a worker would spell __BASE_FILE__ otherwise")
        headers = dict(zip(names, texts(fields, Given.HEADER), strict=True))
        call = NvrtcCall(source, program, given, emit, texts(fields, Given.EXPRESSION), headers)
        self.job, self._as_written = nvrtc_calls.job(call, profile, name, site)
        self._remarks = ""

    def check_options(self, engine: Engine) -> None:
        """The job lacks what was overridden, and NVRTC may have a remark on that."""
        if options.overrides_any(self._options):
            self._remarks = _remarks_on(engine, self.job.compiler, self._options)

    def answer(self, entry: Entry) -> Iterator[Field]:
        nvrtc_calls.check_self_include(entry, self._as_written.file)
        sites = (entry.built.site, self.job.site, self._as_written)
        log = nvrtc_calls.log(entry.log, *sites, self._remarks)
        if entry.refused and not self._is_about_the_source(log):
            raise UsageError("NVRTC refuses it, with a status or an output of its own")
        if not self.job.request.paths:  # or the paths are inputs, and so are this caller's
            self._check_header_names(entry)
        yield Answered.STATUS, _COMPILATION_ERROR if entry.refused else SUCCESS
        yield Answered.LOG, SUCCESS + text.encode(f"{log}\0")
        if entry.refused:
            return
        for expression, lowered in entry.lowered_names.items():
            yield Answered.LOWERED_NAME, text.encode(f"{expression}\0{lowered}")
        for kind, data in {entry.emit: entry.binary, **entry.other_outputs}.items():
            yield _GETTERS.get(kind, Answered.CUBIN), SUCCESS + data + b"\0" * (kind == "ptx")

    def _check_header_names(self, entry: Entry) -> None:
        """A worker finds each header by an absolute path, which `__FILE__` may put in the code."""
        sites, code = (entry.built.site, self.job.site, self._as_written), entry.output("ptx")
        for path in (copy.path for copy in entry.inputs.copies.values()):
            as_called = nvrtc_calls.log(f"{path}(", *sites, "")[:-1]  # as a message would name it
            if as_called != path and holds_text(code or entry.binary, path):
                raise UsageError(f"its code holds the path of {as_called}, spelled as it was found")

    def _is_about_the_source(self, log: str) -> bool:
        are_known = all(map(options.is_recordable, self.job.request.options))
        return are_known and not re.search(r"(?m)^(nvrtc: error:|ptxas )", log)


@lru_cache(256)
def _remarks_on(engine: Engine, compiler: Compiler, given: tuple[str, ...]) -> str:
    request = Request("", (*given, STOP), targets.DEFAULT, "ptx")
    with suppress(UnknownTargetError):  # which would name this trial's target, not the caller's
        log = engine.try_compile(Job(request, Site(), "options", compiler), {}, Cancel()).log
        if (remarks := nvrtc_calls.remarks_in(log)) is not None:
            return remarks
    raise UsageError("NVRTC refuses its options")
