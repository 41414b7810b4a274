"""Turn an nvrtcCompileProgram call into a job, and its entry into what NVRTC's getters return."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from kcache.clients import nvrtc_calls
from kcache.clients.native.fields import SUCCESS, AnswerTag, CallTag, Field, output, texts
from kcache.clients.nvrtc_calls import STOP, NvrtcCall
from kcache.ipc.client import ServiceClient
from kcache.ipc.connection import Cancel
from kcache.model import targets
from kcache.model.client import Profile
from kcache.model.entry import Entry
from kcache.model.request import Compiler, IncludeContext, Job, Request, first_kernel
from kcache.tools import library_identity
from kcache.tools.nvrtc import options
from kcache.util import text
from kcache.util.errors import Cause, Uncacheable, UnknownTargetError

_COMPILATION_ERROR = b"\x06"
_GETTERS = {"ltoir": AnswerTag.LTO_IR, "ptx": AnswerTag.PTX}

# Matches options for outputs whose getters kcache does not serve, and a blank option.
_NOT_UNDERSTOOD = r"\s*--?(?![DUI])([\w-]*tile|gen-opt-lto)|\s*$"
_PCH_FOLDER = re.compile(r"--?pch-dir=(.+)")


def kernel_name(fields: list[Field]) -> str:
    """Return a name for display: from a name expression, the source's first kernel, or "kernel"."""
    for expression in texts(fields, CallTag.EXPRESSION):
        if (name := re.sub(r".*::|^&", "", expression.partition("<")[0])).isidentifier():
            return name
    return first_kernel("".join(texts(fields, CallTag.SOURCE)))


class CompileCall:
    """One call to nvrtcCompileProgram, and the job for it."""

    def __init__(
        self, fields: list[Field], profile: Profile, name: str, context: IncludeContext
    ) -> None:
        """Parse the call. Raise UsageError to leave it to the real library.

        `name` is the job's display name. `context` has the caller's working directory and the
        client's name.
        """
        given = tuple(_without_speed_hints(texts(fields, CallTag.OPTION), profile, context.cwd))
        parsed, names = options.parse(given), texts(fields, CallTag.HEADER_NAME)
        if odd := [option for option in given if re.match(_NOT_UNDERSTOOD, option)]:
            cause = Cause.OUTPUT if odd[0].strip() else Cause.REJECTED_OPTION
            raise Uncacheable(cause, f"kcache does not follow the option {odd[0]!r}")
        if len(set(names)) < len(names):
            raise Uncacheable(Cause.HEADER_NAME, "two of its headers have one name")
        is_real = any(target.startswith("sm_") for target in parsed.targets)
        emit = "ltoir" if options.LTO in parsed.options else targets.BOTH if is_real else "ptx"
        source, program = ("".join(texts(fields, each)) for each in (CallTag.SOURCE, CallTag.NAME))
        headers = dict(zip(names, texts(fields, CallTag.HEADER), strict=True))
        call = NvrtcCall(source, program, given, emit, texts(fields, CallTag.EXPRESSION), headers)
        self.job = nvrtc_calls.job(call, profile, name, context)
        self._options, self._remarks = given, ""

    def check_options(self, service: ServiceClient) -> None:
        """If an option is repeated, ask NVRTC about the options as the caller gave them.

        The job may omit the repeat. Keep NVRTC's warnings for the log, and raise Uncacheable if it
        rejects the options.
        """
        if options.repeats_any(self._options):
            self._remarks = _remarks_on(service, self.job.compiler, self._options)

    def check_entry(self, entry: Entry) -> None:
        """Raise Uncacheable if the entry may differ from what NVRTC would give this caller.

        That includes stored option and ptxas errors, since NVRTC gives those a status or an output
        that `answer` does not reproduce.
        """
        nvrtc_calls.check_entry(entry, self.job)
        if entry.failed and re.search(r"(?m)^nvrtc: error:", entry.log):
            raise Uncacheable(Cause.REJECTED_OPTION, "NVRTC refuses its options")
        if entry.failed and re.search(r"(?m)^ptxas ", entry.log):
            raise Uncacheable(Cause.REJECTED_PTX, "ptxas refuses its code")

    def answer(self, entry: Entry) -> Iterator[Field]:
        log = nvrtc_calls.log(entry.log, entry.built.context, self.job.context, self._remarks)
        yield AnswerTag.STATUS, _COMPILATION_ERROR if entry.failed else SUCCESS
        yield AnswerTag.LOG, output(text.encode(f"{log}\0"))
        if entry.failed:
            return
        for expression, lowered in entry.lowered_names.items():
            yield AnswerTag.LOWERED_NAME, text.encode(f"{expression}\0{lowered}")
        for kind, data in entry.files.items():
            written = data + b"\0" if kind == "ptx" else data
            yield _GETTERS.get(kind, AnswerTag.CUBIN), output(written)


def _without_speed_hints(given: list[str], profile: Profile, cwd: str) -> Iterator[str]:
    """Yield the options, but drop a `--pch-dir` that names an existing folder beside `--pch`.

    kcache keeps its own precompiled headers, and `options.parse` drops `--pch` and `--no-cache`
    later. Raise Uncacheable if this NVRTC is too old to accept one of those two.
    """
    release = library_identity.release(profile.compiler.identity)
    is_automatic = not {"--pch", "-pch"}.isdisjoint(given)
    for option in given:
        if release < options.SPEED_HINTS.get(option.strip(), ()):
            raise Uncacheable(Cause.REJECTED_OPTION, f"this NVRTC has no {option}")
        folder = _PCH_FOLDER.fullmatch(option) if is_automatic else None
        if not (folder and os.path.isdir(text.absolute(folder[1], cwd))):
            yield option


@lru_cache(256)
def _remarks_on(service: ServiceClient, compiler: Compiler, given: tuple[str, ...]) -> str:
    """Return NVRTC's warnings about these options. Raise Uncacheable if it rejects them."""
    request = Request("", (*given, STOP), targets.DEFAULT, "ptx")
    job = Job(request, IncludeContext(), "options", compiler)
    with suppress(UnknownTargetError):  # it would name this check's target, not the caller's
        log = service.compile_only(job, {}, Cancel()).log
        if (remarks := nvrtc_calls.remarks_in(log)) is not None:
            return remarks
    raise Uncacheable(Cause.REJECTED_OPTION, "NVRTC refuses its options")
