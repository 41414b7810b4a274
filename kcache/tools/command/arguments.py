"""Tell from a compiler command's words what it compiles and writes, and which words are paths.

Little else has to be understood, since the tracer sees what the command reads. A command that
writes other files than those expected here is not stored.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kcache.tools.nvcc import options as nvcc_options
from kcache.tools.option_syntax import spellings
from kcache.util import text
from kcache.util.errors import Cause, Uncacheable, UsageError

FILE = ""  # the flag of an input file
_PATHS = {FILE, "@", "-I", "-L", "-o", "-MF", "-MT", "-MQ", "-B", "--sysroot", "-isysroot"}
_PATHS |= {"-isystem", "-iquote", "-idirafter", "-include", "-imacros"}
_PATHS |= {"--system-include", "--pre-include", "--compiler-bindir"}

# gcc's options that take a value. Those of the first kind may be joined to it.
_GCC_JOINED = "-[IDULlBox]|-M[FTQ]|-i(?:system|quote|dirafter|nclude|macros|sysroot)|--sysroot=|@"
_GCC_VALUED = rf"{_GCC_JOINED}|--sysroot|--param|-X\w+|-[zuTe]"
# Each row is the spelling that is used here, then nvcc's other spellings.
_NVCC_VALUED = nvcc_options.VALUED | spellings("""
    -o --output-file | -MF --dependency-output | -MT --dependency-target-name | -x --x
    | -L --library-path | -l --library | @ -optf --options-file | -gencode --generate-code
    | -code --gpu-code | -Xfatbin | -Xlinker --linker-options | -Xnvlink --nvlink-options | -Xcicc
    | --compress-mode -compress-mode
""")
_NVCC_FLAGS = nvcc_options.UNVALUED | spellings("""
    -c --compile -dw --device-w | -cubin --cubin | -ptx --ptx | -fatbin --fatbin | -shared --shared
    | -MD --generate-dependencies-with-compile -MMD --generate-nonsystem-dependencies-with-compile
""")

_QUERY = r"-(E|MM?|###|V|h|dump(?!base|dir).*|print-.*)|--?(version|help.*|dryrun|preprocess)"
# These print times or random names, write other files, or put the whole command into the code.
_NOT_CACHED = (
    r"-(S|v|Q|I-|wrapper|fsyntax-only|gsplit-dwarf|dlink|odir.*)"
    r"|--?(verbose|keep.*|save-temps.*|specs.*|time.*|coverage|output-directory.*|objdir.*)"
    r"|--?(cuda|ltoir|optix-ir|lib|run|device-link)"
    r"|-f(lto.*|plugin.*|profile.*|test-coverage|record-gcc-switches|(time|mem)-report.*|module.*)"
)
_SOURCE = r".*\.(c|cc|cp|cxx|cpp|c\+\+|C|CPP|cu|ii?|s|S|sx|ptx|h|hh|hpp|hxx)"
_ENDINGS = {"object": ".o", "cubin": ".cubin", "ptx": ".ptx", "fatbin": ".fatbin"}
_MOST_OPTION_FILES = 16


class Option(NamedTuple):
    """An option or an input file. It was written as `before`, if any, and `start` + `value`."""

    flag: str
    value: str = ""
    start: str = ""
    before: str = ""

    @property
    def words(self) -> list[str]:
        return [*filter(None, [self.before]), self.start + self.value]

    @property
    def is_a_path(self) -> bool:
        return self.flag in _PATHS and "," not in self.value  # which makes a list for nvcc

    def __str__(self) -> str:
        return shlex.join(self.words)


class Command(NamedTuple):
    """What a command does. Its paths are as they were written."""

    sources: list[str]
    emit: str  # object, cubin, ptx, fatbin, library, program, or a precompiled header
    output: str
    depfile: str
    inputs: list[str]  # all the files that it names, such as objects to link


def parse(words: Iterable[str], is_nvcc: bool) -> list[Option]:
    rest, found = iter(words), []
    for word in rest:
        flag, start = _nvcc_flag(word) if is_nvcc else _gcc_flag(word)
        if flag is None:
            plain = _NVCC_FLAGS.get(word, word) if is_nvcc else word
            found.append(Option(plain, start=word) if word[:1] == "-" else Option(FILE, word))
        elif start:
            found.append(Option(flag, word[len(start) :], start))
        else:
            found.append(Option(flag, next(rest, ""), before=word))
    return found


def of_request(options: Iterable[str], is_nvcc: bool) -> list[Option]:
    """Parse a request's options, each of which is the `str` of an `Option`."""
    try:
        return parse([word for each in options for word in _split(each)], is_nvcc)
    except ValueError as error:
        raise UsageError(f"a command's option is malformed: {error}") from None


def _split(option: str) -> list[str]:
    return shlex.split(option) if "'" in option else option.split(" ")  # which is much faster


def _gcc_flag(word: str) -> tuple[str | None, str]:
    """Return the flag that takes a value, if any, and what precedes that value in this word."""
    if re.fullmatch(_GCC_VALUED, word):
        return word.rstrip("="), ""
    joined = re.match(_GCC_JOINED, word)
    return (joined[0].rstrip("="), joined[0]) if joined else (None, "")


def _nvcc_flag(word: str) -> tuple[str | None, str]:
    name, equals, _ = word.partition("=")
    if name in _NVCC_VALUED:
        return _NVCC_VALUED[name], name + equals if equals else ""
    is_joined = re.match("-[IDULlO]", word) and not re.fullmatch(_NOT_CACHED, word)
    if is_joined and word not in _NVCC_FLAGS:
        return _NVCC_VALUED[word[:2]], word[:2]
    return None, ""


def describe(given: Sequence[Option], is_nvcc: bool, cwd: str) -> Command | None:
    """Return what the command does, or None if it only answers a query or links.

    Raise Uncacheable if it compiles in a way that kcache does not cache.
    """
    options = list(_with_option_files(given, is_nvcc, cwd, _MOST_OPTION_FILES))
    flags, values = {each.flag for each in options}, {x.flag: x.value for x in options}
    found, are_headers = sources(options, is_nvcc)
    if not (found or "-" in flags) or any(re.fullmatch(_QUERY, flag) for flag in flags):
        return None
    if refused := [flag for flag in flags if flag == "-" or re.fullmatch(_NOT_CACHED, flag)]:
        raise Uncacheable(Cause.OUTPUT, f"a command with {min(refused)} is not cached")
    if is_nvcc and any(re.search("[$`]", each.start + each.value) for each in options):
        raise Uncacheable(Cause.OPTION, "nvcc's shell would expand a `$` or a backquote")
    emit = "header" if are_headers else _emit(flags, is_nvcc)
    if (emit not in ("library", "program") and len(found) > 1) or (is_nvcc and emit == "program"):
        raise Uncacheable(Cause.OUTPUT, "the command makes several files, or nvcc a program")
    stem = os.path.splitext(os.path.basename(found[0]))[0]
    default = stem + _ENDINGS[emit] if emit in _ENDINGS else "a.out"
    output = values.get("-o") or (f"{found[0]}.gch" if are_headers else default)
    depfile = values.get("-MF") or f"{os.path.splitext(output)[0]}.d"
    inputs = [each.value for each in options if each.flag == FILE]
    return Command(found, emit, output, depfile if flags & {"-MD", "-MMD"} else "", inputs)


def likely_source(words: Iterable[str]) -> str:
    """Return the name of the file that a command seems to compile, for a message."""
    return next((os.path.basename(x) for x in words if re.fullmatch(_SOURCE, x)), "stdin")


def _emit(flags: set[str], is_nvcc: bool) -> str:
    if is_nvcc and (kinds := [kind for kind in ("cubin", "ptx", "fatbin") if f"-{kind}" in flags]):
        return kinds[0]
    if flags & {"-c", nvcc_options.SEPARATE}:
        return "object"
    return "library" if "-shared" in flags else "program"


def sources(options: Sequence[Option], is_nvcc: bool) -> tuple[list[str], bool]:
    """Return the input files that are compiled, and whether they are headers to precompile."""
    languages = [each.value for each in options if each.flag == "-x"]
    language = languages[-1] if is_nvcc and languages else "none"  # gcc's holds from there on
    found, are_headers = [], False
    for flag, value, *_ in options:
        language = value if flag == "-x" and not is_nvcc else language
        if flag == FILE and (language != "none" or re.fullmatch(_SOURCE, value)):
            found.append(value)
            by_name = language == "none" and os.path.splitext(value)[1].startswith(".h")
            are_headers |= by_name or language.endswith("-header")
    return found, are_headers


def _with_option_files(
    options: Iterable[Option], is_nvcc: bool, cwd: str, depth: int
) -> Iterator[Option]:
    """Yield the options, with those that an options file holds in the place of its name."""
    for option in options:
        if option.flag != "@":
            yield option
            continue
        for name in option.value.split(",") if is_nvcc else [option.value]:
            try:
                if not depth or name.startswith(("/dev/", "/proc/")):
                    raise ValueError("it leads to too many others, or is a stream")
                words = shlex.split(text.decode(text.read_regular(os.path.join(cwd, name))[0]))
            except (OSError, ValueError) as error:
                raise Uncacheable(
                    Cause.OPTION, f"can't read the options in {name}: {error}"
                ) from None
            yield from _with_option_files(parse(words, is_nvcc), is_nvcc, cwd, depth - 1)


_TARGET_FLAGS = ("--gpu-architecture", "-gencode", "-code")
_TARGET = r"\b(sm|compute|lto)_(\d{2,3}[af]?)\b"


def plain_target(options: Iterable[Option]) -> str:
    """Return the one GPU that nvcc's options name, as in sm_90a, or "" if there is no such one."""
    named = [each.value for each in options if each.flag in _TARGET_FLAGS]
    versions = {version for value in named for _, version in re.findall(_TARGET, value)}
    is_plain = len(versions) == 1 and all(re.search(_TARGET, value) for value in named)
    return f"sm_{versions.pop()}" if is_plain else ""


def retargeted(options: Iterable[Option], target: str) -> list[Option]:
    """Return the options with the GPU `target` in place of their `plain_target`."""
    version = target.partition("_")[2]
    return [
        each._replace(value=re.sub(_TARGET, rf"\1_{version}", each.value))
        if each.flag in _TARGET_FLAGS
        else each
        for each in options
    ]
