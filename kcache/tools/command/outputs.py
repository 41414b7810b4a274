"""A hit's outputs: whether they can be written, and their paths and names for this call."""

import os
import re
import stat
import zlib
from collections.abc import Sequence

from kcache.model.entry import Entry
from kcache.model.request import Job
from kcache.tools.command import compilers
from kcache.tools.command.arguments import Command
from kcache.util.errors import Cause, Uncacheable

DEPFILE = "depfile"  # the names of an entry's files, besides its main output
PATH_HASH = "path hash"  # the hash to replace in the main output
WRITTEN_IN_PLACE = (DEPFILE, "cubin", "ptx", "fatbin")  # a compiler makes the others anew

_DEPFILE_COLUMNS = 72


def check_writable(command: Command, cwd: str) -> None:
    """Raise Uncacheable unless renaming a file to each output does what the compiler would do."""
    for kind, name in ((command.emit, command.output), (DEPFILE, command.depfile)):
        path = os.path.join(cwd, name)
        is_plain = name != "-" and os.access(os.path.dirname(path), os.W_OK)
        if name and os.path.lexists(path):
            status = os.lstat(path)
            inputs = (os.path.join(cwd, each) for each in command.inputs)
            is_plain &= stat.S_ISREG(status.st_mode) and os.access(path, os.W_OK)
            is_plain &= status.st_nlink == 1 or kind not in WRITTEN_IN_PLACE
            is_plain &= not any(os.path.exists(x) and os.path.samefile(x, path) for x in inputs)
        if name and not is_plain:
            raise Uncacheable(Cause.OUTPUT, f"{name} is not a plain file of its own to write")


def path_hash(real_source: str) -> bytes:
    """Return what nvcc puts into the names in an anonymous namespace, and into a module's id."""
    return b"%08x" % zlib.crc32(os.fsencode(real_source))


def moved(data: bytes, then: Sequence[str], now: Sequence[str]) -> bytes:
    """Return a text with each folder in `then` replaced by its counterpart in `now`."""
    moves = {os.fsencode(a): os.fsencode(b) for a, b in zip(then, now, strict=False) if a != b}
    if not moves:
        return data
    folders = b"|".join(map(re.escape, moves))
    # A path may follow the code for a colour, or be part of a link to the file.
    start = rb"(?:(?<![\w./+@~-])|(?<=\x1b\[K)|(?<=\dm)|(?<=file://))"
    return re.sub(
        rb"%s(?:%s)(?![\w.+@~=\x80-\xff-])" % (start, folders), lambda x: moves[x[0]], data
    )


def wrapped(depfile: bytes) -> bytes:
    """Return a depfile with its lines broken where gcc breaks them."""
    result = bytearray()
    for rule in depfile.replace(b" \\\n ", b" ").splitlines(keepends=True):
        column = 0
        for word in re.split(rb"(?<!\\) ", rule):
            if column and column + len(word.rstrip(b":\n")) > _DEPFILE_COLUMNS:
                result += b" \\\n"
                column = 0
                word = b" " + word
            elif column:
                word = b" " + word
            result += word
            column += len(word)
    return bytes(result)


def adapted(data: bytes, entry: Entry, job: Job) -> bytes:
    """Return an entry's messages or depfile as the job's own compile would write them."""
    return _rehashed(moved(data, entry.built.context.search, job.context.search), entry, job)


def _rehashed(data: bytes, entry: Entry, job: Job) -> bytes:
    if not (data and (old := entry.files.get(PATH_HASH))):
        return data
    return data.replace(b"_%s_" % old, b"_%s_" % path_hash(os.path.realpath(job.context.file)))


def for_job(entry: Entry, job: Job) -> dict[str, bytes]:
    """Return the main output and any depfile, as the job's own compile would write them."""
    files = {entry.emit: _rehashed(entry.binary, entry, job)}
    if (then := entry.files.get(DEPFILE)) is not None:
        now = adapted(then, entry, job)
        files[DEPFILE] = (
            now if now == then or compilers.is_nvcc(job.compiler.path) else wrapped(now)
        )
    return files
