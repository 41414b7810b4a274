"""Record into a file that may hold an earlier recording, and drop what the new one outdates."""

import os
from contextlib import suppress

from kcache.inputs.recording import jsonl, schema
from kcache.inputs.recording.reader import RecordReader
from kcache.inputs.recording.schema import Record
from kcache.util.errors import KcacheError


class Update:
    """One run's additions to the recording at `path`, which is created if it is missing.

    A framework's record is outdated if a file that defines its kernel or graph was edited before
    the run. The program records it anew if it still needs it.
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
            lines = [schema.is_outdated_by_an_edit(x) and jsonl.encoded(x) for x in records]
            if not has_succeeded and all(line in self._is_outdated for line in lines if line):
                return records
            pairs = zip(records, lines, strict=True)
            return [record for record, line in pairs if not (line and self._is_outdated.get(line))]

        return jsonl.compact(self._path, without_outdated)

    def finish_at_exit(self) -> None:
        """Like `finish`, when the program's status is unknown. Ignore errors: this only tidies."""
        with suppress(KcacheError, OSError):
            if os.path.exists(self._path):
                self.finish(has_succeeded=False)
