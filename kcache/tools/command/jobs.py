"""Make a command's job, in which the folders that may move are numbered, and undo that."""

import os

from kcache.model.request import COMMAND, HOST, Job, Request
from kcache.tools.base import Call
from kcache.tools.command import arguments, compilers, folders
from kcache.tools.command.arguments import Command, Option
from kcache.tools.command.folders import Folders
from kcache.util import text
from kcache.util.errors import Cause, Uncacheable, UsageError

_ANY_OUTPUT = "%output"
_FOR_THE_GPU = ("cubin", "ptx", "fatbin")
_NO_PLAIN_TARGET = "various"  # nvcc's default, or several


def of(call: Call, options: list[Option], command: Command) -> Job:
    """Return the job of a command, given its options as they are written."""
    cwd, program = call.context.cwd, call.compiler.path
    if any(each.is_a_path and each.value[:1] == "%" for each in options):
        raise Uncacheable(Cause.OPTION, "a path starts with %")
    source = os.path.join(cwd, command.sources[0])
    # The output's name is often random. A depfile or a linked file may show it, but no other.
    has_any_name = command.emit in ("object", *_FOR_THE_GPU) and not command.depfile
    paths = [
        each for each in options if each.is_a_path and not (has_any_name and each.flag == "-o")
    ]
    named = [_folder(each, cwd) for each in paths]
    named += [os.path.dirname(os.path.realpath(source)), os.path.dirname(program)]
    named.append(os.path.dirname(os.path.dirname(os.path.realpath(program or "/"))))
    places = Folders(folders.outermost(named))
    numbered = [
        each._replace(value=places.numbered(each.value) if each in paths else _ANY_OUTPUT)
        if each.is_a_path
        else each
        for each in options
    ]
    is_nvcc = compilers.is_nvcc(call.context.library)
    arch = (arguments.plain_target(options) or _NO_PLAIN_TARGET) if is_nvcc else HOST
    context = call.context._replace(
        file=source, packages=(), search=tuple(places.paths), output=command.output, tool=COMMAND
    )
    return Job(
        Request(call.source, tuple(map(str, numbered)), arch, command.emit),
        context,
        f"{os.path.basename(source)}@{compilers.family(call.context.library)}",
        call.compiler,
        is_host_code=command.emit not in _FOR_THE_GPU or bool(command.depfile),
        generated=call.headers,
    )


def _folder(option: Option, cwd: str) -> str:
    """Return the folder through which an option's path is reached."""
    if option.value[:1] != "/":
        return cwd
    is_a_folder = option.flag in ("-I", "-L", "-B") or option.flag.startswith(("-isys", "--sys"))
    is_a_folder |= option.flag in ("-iquote", "-idirafter")
    return option.value if is_a_folder else os.path.dirname(option.value)


def with_actual_paths(call: Call) -> list[Option]:
    """Return a call's options, with the folders of its context in place of their numbers."""
    context = call.context
    places = Folders(context.search)
    return [
        each._replace(
            value=context.output if each.value == _ANY_OUTPUT else places.actual(each.value)
        )
        if each.is_a_path
        else each
        for each in arguments.of_request(call.options, compilers.is_nvcc(context.library))
    ]


def described(options: list[Option], library: str, cwd: str) -> Command:
    if not (command := arguments.describe(options, compilers.is_nvcc(library), cwd)):
        raise UsageError("a recorded command compiles nothing")
    return command


def as_called(job: Job, any_output: str = "") -> tuple[list[Option], Command]:
    """Return a job's options as the compiler gets them, and what they make it do.

    `any_output` takes the place of the output's path, if that is not part of the request.
    """
    request, context = job.request, job.context._replace(output=any_output or job.context.output)
    call = Call(job.compiler, job.name, request.source, request.options, "", "", context)
    options = with_actual_paths(call)
    return options, described(options, context.library, context.cwd)


def source_text(path: str) -> str:
    """Return a source exactly as it is on disk. Raise UsageError if it is not a regular file."""
    try:
        if path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/"):
            raise OSError(0, "Is a stream")
        return text.decode(text.read_regular(path)[0])
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
