"""A kernel as the user describes it, and its conversion to a job for one target."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

from kcache import tools
from kcache.model import targets
from kcache.model.client import FindProfile, Profile
from kcache.model.reasons import Verdict
from kcache.model.request import DEFAULT_TOOL, IncludeContext, Job, Part, first_kernel
from kcache.tools import BACKENDS
from kcache.tools.base import Call
from kcache.util import text
from kcache.util.errors import UsageError, suggestion
from kcache.util.logs import log

Define = str | int | float | bool | None
PathLike = str | os.PathLike[str]

_MACRO = re.compile(r"[A-Za-z_$][\w$]*(\([\w\s,.]*\))?")


@dataclass(frozen=True)
class Kernel:
    """A kernel to build, as the user describes it.

    `source` is a path or CUDA text. A string is text if it has a line break, or if it has `{` or
    `;` and names no file. Relative paths start at the working directory.
    """

    source: PathLike
    _: KW_ONLY
    name: str | None = None
    arch: str | Sequence[str] = ()
    defines: Mapping[str, Define] = field(default_factory=dict)
    include: Sequence[PathLike] = ()
    options: Sequence[str] = ()
    name_expressions: Sequence[str] = ()
    headers: Mapping[str, str] = field(default_factory=dict)
    emit: str | None = None
    cupy_defaults: bool = True
    backend: str = DEFAULT_TOOL


@dataclass(frozen=True)
class KernelSpec:
    """A kernel whose source has been read and whose arguments have been checked.

    `job` turns it into a job, by adding a target and the client's compiler and defaults.
    """

    source: str
    context: IncludeContext  # with only the user's folders
    name: str
    options: tuple[str, ...]
    name_expressions: tuple[str, ...] = ()
    headers: Mapping[str, str] = field(default_factory=dict)
    emit: str | None = None
    arch: tuple[str, ...] = ()
    default_options: bool = True  # whether to add the client's default options
    default_folders: bool = True  # whether to add the client's default include folders
    own_target: str = ""  # from `targets.fixed_target`, such as sm_90a; empty if any GPU will do
    tool: str = DEFAULT_TOOL  # the compiler or linker that builds it
    verdict: Verdict = Verdict.COMPILED  # with any other, a compile error is cached, not a failure
    recorded_target: str = ""  # the target that it has in the journal or store that it came from
    default_target: str = ""  # to build if no target is named, besides those of any GPUs here
    package: str = ""  # the package that requested the kernel
    outdated: str = ""  # if a package or file has changed since it was recorded, which one
    binaries: Mapping[str, bytes] = field(default_factory=dict)  # a link's ready-made inputs
    parts: tuple[tuple[str, "KernelSpec", str], ...] = ()  # a link's inputs to build, as in `Job`
    is_extra: bool = False  # added by kcache, not the user: built if possible, and not reported
    seconds: float = 0  # the compile time in its recording, if any
    environment: Mapping[str, str] | None = None  # for a command, as in `Job`
    details: Mapping[str, str] = field(default_factory=dict)

    def with_defines(self, defines: Mapping[str, Define]) -> "KernelSpec":
        added = [define_option(name, value) for name, value in defines.items()]
        return replace(self, options=tools.named(self.tool).parse([*self.options, *added]).options)

    def target_for(self, wanted: str) -> str | None:
        """Return the target to build for the GPU `wanted`, which is normally `wanted` itself.

        A kernel that was recorded with a suffix, as in sm_90a, keeps the suffix, and gives None if
        that GPU can't run such code. One recorded with no target gives `targets.DEFAULT`.
        """
        if self.own_target in ("", targets.DEFAULT):
            return self.own_target or wanted
        if not targets.runs_on(self.own_target, targets.number(wanted)):
            return None
        return wanted.removesuffix(targets.suffix(wanted)) + targets.suffix(self.own_target)

    def profile(self, find: FindProfile) -> Profile:
        return find(self.tool, self.context.library)

    def linked(self, profile: Profile) -> "KernelSpec":
        """Return a spec for the link that the client runs before loading this relocatable code."""
        tool, source = profile.link
        context, parts = IncludeContext(), (("0", self, ""),)
        return KernelSpec(source, context, self.name, (), tool=tool, parts=parts, is_extra=True)

    def job(self, find: FindProfile, target: str, more_folders: Sequence[str] = ()) -> Job:
        """Return the job that builds this kernel for `target`, with `more_folders` added as -I.

        In a link's job, the inputs that `parts` make are placeholders, for `Job.with_inputs` to
        replace once they are built.
        """
        profile, real = self.profile(find), f"sm_{target.partition('_')[2]}"
        parts = tuple(
            Part(name, part.job(find, part.target_for(real) or real, more_folders), output)
            for name, part, output in self.parts
        )
        context = self.context._replace(search=(*self.context.search, *more_folders))
        if self.default_folders:
            context = profile.with_default_folders(context, is_a_file=self.default_options)
        call = Call(
            profile.compiler,
            self.name,
            self.source,
            (*self.options, *(profile.added_to(self.options) if self.default_options else ())),
            *targets.with_output(target, self.emit),
            context if self.default_folders else profile.classify_folders(context),
            self.name_expressions,
            self.headers,
            {**self.binaries, **{name: job.request.digest.encode() for name, job, _ in parts}},
            profile.hints,
        )
        return (
            tools.named(self.tool)
            .job(call)
            ._replace(
                parts=parts,
                seconds=self.seconds,
                environment=self.environment,
                details=self.details,
            )
        )


def is_text(source: PathLike) -> bool:
    """Guess whether `source` is CUDA text rather than a path.

    It is text if it has a line break, or if it has `{` or `;` and no file has that name.
    """
    if not isinstance(source, str):
        return False
    return "\n" in source or (any(mark in source for mark in "{;") and not os.path.exists(source))


def read(kernel: Kernel, base: str) -> KernelSpec:
    """Check a kernel's arguments, read its source, and return its spec. Raise UsageError if wrong.

    Relative paths start at the folder `base`.
    """
    if not isinstance(kernel.source, str | os.PathLike):
        raise UsageError(f"a source is a path or text, not {type(kernel.source).__name__}")
    for name in ("include", "options", "name_expressions"):
        if isinstance(getattr(kernel, name), str | os.PathLike | None):
            raise UsageError(f"{name} takes a list, not {getattr(kernel, name)!r}")
    if kernel.backend not in BACKENDS:
        hint = suggestion(str(kernel.backend), BACKENDS)
        raise UsageError(f"there is no backend {kernel.backend!r}; {hint}")
    if kernel.emit in (targets.BOTH, targets.ADDED):
        raise UsageError(f"can't emit {kernel.emit!r}; {suggestion(kernel.emit, targets.EMITS)}")
    if is_text(kernel.source):
        file, source = "", str(kernel.source)
    else:
        file = text.absolute(os.fspath(kernel.source), base)
        source = text.read(file)
    defines = [define_option(name, value) for name, value in kernel.defines.items()]
    options, folders, given_targets = tools.named(kernel.backend).parse([*kernel.options, *defines])
    for option in options:
        if re.match(r"-D.*\s(-[DUI]\w|--[a-z])", option):
            log.warning("%r is taken as one macro; give each option by itself", option)
    for target in given_targets:
        raise UsageError(f"give the target {target} with --arch (or `arch`), not among the options")
    search = (text.absolute(os.fspath(folder), base) for folder in (*kernel.include, *folders))
    return KernelSpec(
        source,
        IncludeContext(file, tuple(search), cwd=base),
        kernel.name or os.path.splitext(os.path.basename(file))[0] or first_kernel(source),
        options,
        tuple(kernel.name_expressions),
        dict(kernel.headers),
        kernel.emit,
        targets.parse(kernel.arch),
        kernel.cupy_defaults,
        kernel.cupy_defaults,
        tool=kernel.backend,
    )


def define_option(name: str, value: Define) -> str:
    if not _MACRO.fullmatch(name):
        raise UsageError(f"{name!r} can't be the name of a macro")
    if "\n" in str(value):
        raise UsageError(f"the value of the macro {name} must be one line")
    if value is None:
        return f"-D{name}"
    return f"-D{name}={int(value) if isinstance(value, bool) else value}"
