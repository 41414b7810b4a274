"""Create, list and lock the files of a store, which users and hosts may share."""

import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

from kcache.model.entry import BUCKET
from kcache.store import old_formats
from kcache.util import filesystem
from kcache.util.errors import KcacheError

if TYPE_CHECKING:
    from kcache.util.locks import LockResult

TRANSIENT_ERRORS = (errno.ESTALE, errno.EBUSY, errno.EEXIST, errno.ENOENT, errno.EAGAIN)

SHARED = "v1"  # the bucket for pins, releases, the journal, locks and temporary files
BUCKETS = (BUCKET, *old_formats.BUCKETS)  # those with entries

_OWN_NAMES = {*BUCKETS, "CACHEDIR.TAG", "lost+found"}  # in a root that is only a store

T = TypeVar("T")


def retried(action: Callable[[], T]) -> T:
    """Call `action`, retrying on transient errors.

    Those come from network file systems, and from a concurrent prune that removes a folder.
    """
    for pause in (0, 0.01, 0.05, 0.2):
        try:
            return action()
        except OSError as error:
            if error.errno not in TRANSIENT_ERRORS:
                raise
            time.sleep(pause)
    return action()


class Folder:
    """A store's folder, which does not exist until the first write."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.shared = f"{root}/{SHARED}"

    def children(self, relative: str, pattern: re.Pattern[str]) -> list[os.DirEntry[str]]:
        """List the items whose names match `pattern` in `relative`, a folder below `root`.

        A folder that is missing or behind a symbolic link counts as empty. Raise KcacheError if
        its bucket is a link.
        """
        bucket, *parts = relative.split("/")
        if os.path.islink(path := f"{self.root}/{bucket}"):
            raise KcacheError(f"{path} is a link; name the real store with --cache-dir")
        for part in parts:
            if os.path.islink(path := f"{path}/{part}"):
                return []
        return listed(path, pattern)

    @contextmanager
    def lock(self, name: str, timeout: float) -> Iterator["LockResult"]:
        from kcache.util import locks  # a hit takes none

        with locks.locked(path := f"{self.shared}/locks/{name}", timeout, self.create) as held:
            try:
                yield held
            finally:
                if held:
                    with suppress(OSError):
                        os.unlink(path)

    @contextmanager
    def exclusive(self, path: str, timeout: float) -> Iterator[None]:
        """Lock the file `path`, or raise OSError: TimeoutError if another holder keeps it.

        If `flock` does not work on that file, a lock file takes its place. The parent of its folder
        is locked too. That may hold only on this host, but is all there is on a full disk.
        """
        from kcache.util import lockfile, locks

        with ExitStack() as stack:
            folder, results = os.path.dirname(os.path.dirname(path)), []
            for each, opener in ((folder, self._open_folder), (path, self.create)):
                results.append(stack.enter_context(locks.locked(each, timeout, opener)))
                if results[-1] is locks.LockResult.BUSY:
                    raise lockfile.timed_out(path, timeout)
            has_folder, has_file = results
            try:
                if not has_file:
                    stack.enter_context(lockfile.exclusive(f"{path}.holder", timeout, False))
            except OSError as error:
                if isinstance(error, TimeoutError) or not has_folder:
                    raise
            yield

    def _open_folder(self, path: str) -> int:
        self.make_folder(self.shared)
        return os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    def write(self, path: str, data: bytes, durable: bool = False) -> None:
        """Write `data` to `path` atomically. With `durable`, sync it to disk before the rename."""

        def attempt() -> None:
            with self.temporary([data], durable) as temporary:
                self.make_folder(os.path.dirname(path))
                os.replace(temporary, path)

        retried(attempt)

    @contextmanager
    def temporary(
        self, chunks: Iterable[bytes], durable: bool = False, withheld: int = 0
    ) -> Iterator[str]:
        """Write `chunks` to a new file in `tmp/`, and yield its path. Remove it afterwards.

        The file never has the permissions `withheld`. Prune leaves it, and any file whose name is
        its own and a dot and a number, until the block ends.
        """
        path = f"{self.shared}/tmp/{os.urandom(32).hex()}"
        try:
            with open(self.create(path, withheld=withheld), "wb") as file:
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                file.writelines(chunks)
                file.flush()
                if durable:
                    os.fsync(file)
                os.close(os.dup(file.fileno()))  # NFS reports a full disk at close
                yield path
        finally:
            with suppress(OSError):
                os.unlink(path)

    def create(self, path: str, flags: int = 0, withheld: int = 0) -> int:
        """Open a file for reading and writing, creating it and its folders if needed."""
        flags |= os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        try:
            fd = os.open(path, flags, 0o666 & ~withheld)
        except FileNotFoundError:
            self.make_folder(os.path.dirname(path))
            fd = os.open(path, flags, 0o666 & ~withheld)
        self._share(fd, (stat.S_IRGRP | stat.S_IWGRP) & ~withheld)
        return fd

    def make_folder(self, path: str) -> None:
        if os.path.isdir(path):
            return
        if is_a_bucket := os.path.dirname(path) == os.path.dirname(self.shared):
            os.makedirs(self.root, exist_ok=True)
        else:
            self.make_folder(os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path)
            self._share(path, stat.S_IRWXG)
            if is_a_bucket:
                self._tag(path)

    def _tag(self, bucket: str) -> None:
        # Backups skip a tagged folder, so one that holds other files must not be tagged.
        alone = set(os.listdir(self.root)) <= _OWN_NAMES
        folder = self.root if alone else bucket
        with suppress(OSError), open(f"{folder}/CACHEDIR.TAG", "xb") as file:
            file.write(filesystem.CACHEDIR_TAG)

    def _share(self, target: int | str, bits: int) -> None:
        """Add the mode `bits` to a new path or descriptor, and give it the group of the store.

        Do so only if the store's root is group-writable and, unlike /tmp, not sticky.
        """
        with suppress(OSError):
            root = os.stat(self.root)
            if root.st_mode & stat.S_IWGRP and not root.st_mode & stat.S_ISVTX:
                os.chmod(target, stat.S_IMODE(os.stat(target).st_mode) | bits)
                os.chown(target, -1, root.st_gid)


def listed(folder: str, pattern: re.Pattern[str]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            return [child for child in listing if pattern.fullmatch(child.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def rename_if_absent(source: str, path: str) -> bool:
    """Move a file to `path`, unless something is there. Return whether it was moved."""
    try:
        os.link(source, path)
    except FileExistsError:
        return False
    except OSError:  # some file systems have no hard links
        if os.path.lexists(path):
            return False
        os.replace(source, path)
    else:
        with suppress(FileNotFoundError):
            os.unlink(source)
    return True
