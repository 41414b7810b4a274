"""Record into a file that may hold an earlier recording, and drop what the new one outdates."""

import os
from contextlib import suppress

from kcache.inputs.recording import jsonl, schema
from kcache.inputs.recording.reader import RecordReader
from kcache.inputs.recording.schema import Record
from kcache.model.request import FOLDER
from kcache.util.errors import KcacheError


class Update:
    """One run's additions to the recording at `path`, which is created if it is missing.

    A framework's record is outdated if a file that defines its kernel or graph was edited before
    the run. The program records it anew if it still needs it. A folder's record is outdated once
    the run has recorded that folder anew for the same GPU, with that command or another version.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        jsonl.compact(path)
        records, reader = (
            filter(schema.is_outdated_by_an_edit, jsonl.read(path)),
            RecordReader(path),
        )
        self._is_outdated = {jsonl.encoded(x): bool(reader.edited_file(x)) for x in records}

    def finish(self, has_succeeded: bool) -> int:
        """Compact the recording, and return the number of its kernels.

        Outdated records stay if the program failed before it had recorded any framework's.
        """

        def without_outdated(records: list[Record]) -> list[Record]:
            lines = [jsonl.encoded(x) if schema.is_outdated_by_an_edit(x) else b"" for x in records]
            pairs = list(zip(records, lines, strict=True))
            new = [record for record, line in pairs if line and line not in self._is_outdated]
            if not (has_succeeded or new):
                return records
            folders = [record for record in new if record.get("kind") == FOLDER]

            def stays(record: Record, line: bytes) -> bool:
                if line not in self._is_outdated:  # it is new, or can't be outdated
                    return True
                return not (self._is_outdated[line] or any(_replaces(x, record) for x in folders))

            return [record for record, line in pairs if stays(record, line)]

        return jsonl.compact(self._path, without_outdated)

    def finish_at_exit(self) -> None:
        """Like `finish`, when the program's status is unknown. Ignore errors: this only tidies."""
        with suppress(KcacheError, OSError):
            if os.path.exists(self._path):
                self.finish(has_succeeded=False)


def _replaces(folder: Record, old: Record) -> bool:
    """Return whether a folder's new record takes the place of an earlier record."""

    def same(field: str) -> bool:
        return folder.get(field) == old.get(field)

    is_that_folder = same("kind") and same("name") and same("made_for")
    return is_that_folder and (same("program") or not same("release"))
