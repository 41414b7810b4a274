"""The result of a lookup. It is apart from messages.py, which a hit has no need of."""

from typing import NamedTuple

from kcache.model.entry import Entry
from kcache.model.reasons import Miss, Origin
from kcache.tools.includes.headers import Freshness


class Answer(NamedTuple):
    """An entry for a job, and where it came from."""

    entry: Entry
    origin: Origin
    freshness: Freshness | None = None  # None if the entry is already stale, or not yet checked
    miss: Miss | None = None  # why it was compiled; None for a hit
    unstored: str | None = None  # why storing it failed; None also if it was not to be stored
