"""Write and read the gzipped ustar archives that bundles and the layers of images are.

An archive is read as a stream and never extracted, so no name in it is used as a path.
"""

import gzip
import io
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import IO, Any

from kcache.model import entryfile
from kcache.util import blobs
from kcache.util.blobs import Blob
from kcache.util.errors import DamagedError

MAX_BYTES = 64 << 30
END = bytes(2 * tarfile.BLOCKSIZE)


def member(name: str, file: Blob | None) -> Iterator[bytes]:
    """Return the bytes of one member, with no time or owner. None stands for a folder."""
    header = tarfile.TarInfo(name)
    if file is None:
        header.type, header.mode, file = tarfile.DIRTYPE, 0o755, blobs.of(b"")
    header.size = file.size
    padding = bytes(-file.size % tarfile.BLOCKSIZE)
    return chain([header.tobuf(tarfile.USTAR_FORMAT)], file.chunks(), [padding])


@contextmanager
def zipping(stream: IO[bytes]) -> Iterator[Callable[[bytes], object]]:
    """Yield a function that compresses bytes into `stream`, always to the same result."""
    with gzip.GzipFile("", "wb", compresslevel=6, fileobj=stream, mtime=0) as zipped:
        yield zipped.write


class _Member(tarfile.TarInfo):
    """Refuses all but plain members, before `tarfile` reads an extended header of any size."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.type not in (tarfile.REGTYPE, tarfile.DIRTYPE):
            raise DamagedError(f"its member {self.name!r} is a link, or otherwise not a file")
        if not 0 <= self.size <= entryfile.MAX_BYTES or archive.offset + self.size > MAX_BYTES:
            raise DamagedError(
                f"it unpacks beyond the limits of {entryfile.MAX_BYTES >> 20} MiB an entry"
                f" and {MAX_BYTES >> 30} GiB in all"
            )
        return super()._proc_member(archive)  # type: ignore[misc]


def members(stream: io.BufferedIOBase, scratch: str | None) -> Iterator[tuple[str, Blob | None]]:
    """Yield each member's name and content, or None for a folder. Raise DamagedError on a fault.

    A large member waits in the folder `scratch`.
    """
    try:
        with (
            gzip.GzipFile(fileobj=stream) as unzipped,
            tarfile.open(fileobj=unzipped, mode="r|", tarinfo=_Member) as archive,
        ):
            for each in archive:
                file = archive.extractfile(each)
                chunks = file and iter(partial(file.read, blobs.CHUNK_BYTES), b"")
                yield each.name, blobs.spooled(chunks, scratch) if chunks else None
            # Reading to the very end also makes gzip check its checksum.
            if any(archive.fileobj.read(2 * tarfile.RECORDSIZE)) or archive.fileobj.read(1):
                raise DamagedError("something follows its end")
    except EOFError:
        raise DamagedError("it is cut short") from None
    except (zlib.error, gzip.BadGzipFile, tarfile.TarError) as error:
        raise DamagedError(str(error)) from None
