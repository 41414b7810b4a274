"""Queries over a whole store. They work even if its SQLite file is missing, locked or corrupt."""

import json
import os
import shutil
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import quote

from kcache.model.request import IncludeContext
from kcache.store import database, history, usage_reader
from kcache.store.counters import ADVISED
from kcache.store.files import DIGEST, SHARDS, Address, Store
from kcache.store.old_formats import index as old_index
from kcache.util.errors import DamagedError, KcacheError
from kcache.util.logs import log

PAGE = 1000
ORDERS = {"used": "last_used", "size": "size", "name": "name", "built": "built"}

_FIRST_PAGE = 64  # small, since many callers stop early
_COMPLETE = "index complete"  # a counter that is set once every file has been seen
_FAR_FUTURE = 1e11

T = TypeVar("T")


class Row(NamedTuple):
    """What the index knows of one entry."""

    key: str
    request: str
    name: str
    defines: str
    arch: str
    emit: str
    source: str  # the digest of the source text
    size: int
    built: float
    last_used: float
    hits: int
    file: str  # the last source file that it was used for
    context_json: str
    rebuildable: int  # 1 if a tool has built it, and 0 if only its framework can
    failed: int  # 1 for a compile error
    used: int  # 1 once a program has requested it, and not only `build` or `warm`
    store: str  # the root of the store or layer

    @property
    def label(self) -> str:
        return f"{self.name} {self.defines}".rstrip()

    @property
    def client(self) -> str:
        return (self.context or IncludeContext()).client

    @property
    def address(self) -> Address:
        return Address(self.request, self.key)

    @property
    def context(self) -> IncludeContext | None:
        """The include context of the last use. None if that part of the index is damaged."""
        with suppress(ValueError, TypeError, KeyError):
            return IncludeContext.from_json(json.loads(self.context_json))
        return None


def _require(condition: bool) -> None:
    if not condition:
        raise DamagedError("a row of the index is malformed")


class Filter(NamedTuple):
    """An SQL condition. Values are always bound, never pasted in."""

    sql: str = "1"
    values: tuple[object, ...] = ()

    def __and__(self, other: "Filter") -> "Filter":
        return Filter(f"({self.sql}) AND ({other.sql})", self.values + other.values)

    def __or__(self, other: "Filter") -> "Filter":
        return Filter(f"({self.sql}) OR ({other.sql})", self.values + other.values)


def equal(column: str, value: str) -> Filter:
    return Filter(f"{column} = ?", (database.storable(value),))


def starting(column: str, prefix: str) -> Filter:
    prefix = database.storable(prefix)
    return Filter(f"{column} >= ? AND {column} < ?", (prefix, f"{prefix}\U0010ffff"))


def named(name: str) -> Filter:
    """Select the entries named `name`, or `name@CALLER` as a program's kernels may be."""
    return equal("name", name) | starting("name", f"{name}@")


def context_with_name(name: str) -> Filter:
    """Select the entries whose last include context has a path or other text ending in `name`."""
    return Filter("instr(site, ?)", (json.dumps(name)[1:],))


def matching(pattern: str | None, targets: Sequence[str] = ()) -> Filter:
    """Select the entries that match `pattern` and have one of `targets`. An empty one selects all.

    `pattern` may be a part of the name in any case, a glob for the name with or without its
    `@CALLER`, or at least the first four digits of the key.
    """
    found = Filter()
    if pattern:
        pattern = database.storable(pattern)
        found = Filter("instr(lower(name), lower(?))", (pattern,))
        if len(pattern) >= 4:
            found |= starting("key", pattern)
        found |= Filter("name GLOB ? OR name GLOB ?", (pattern, f"{pattern}@*"))
    if targets:
        found &= Filter(f"arch IN ({', '.join('?' * len(targets))})", tuple(targets))
    return found


class Index:
    """A store's index, which catches up with new entries and usage logs at the first query.

    It uses the store's SQLite file, and rebuilds that if it is corrupt. Failing that, it uses a
    private copy, or else a private database built from the entry files, or else raises KcacheError.
    With `read_only`, it only reads the file as it is, and after any failure all queries give no
    rows.
    """

    def __init__(self, store: Store, read_only: bool = False) -> None:
        self.store = store
        self.was_corrupt = False
        self._as_is = read_only
        self._db: sqlite3.Connection | None = None
        self._is_private = False
        fallbacks = [] if read_only else [self._open_copy, self._open_new]
        self._openers = [self._open_own, *fallbacks]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._db:
            self._db.close()
        self._db = None

    def rows(
        self,
        where: Filter | None = None,
        order: str = "name",
        descending: bool = False,
        limit: int | None = None,
    ) -> Iterator[Row]:
        """Yield the matching rows. They are read in pages, to bound memory use and lock times."""
        after, size = None, _FIRST_PAGE
        while limit is None or limit > 0:
            size = min(4 * size if after else size, PAGE, limit or PAGE)
            page = self._page(where or Filter(), order, descending, after, size)
            yield from page
            if len(page) < size:
                return
            after, limit = page[-1], limit and limit - size

    def _page(
        self, where: Filter, order: str, descending: bool, after: Row | None, size: int
    ) -> list[Row]:
        column, direction = ORDERS[order], "DESC" if descending else "ASC"
        if after:
            position = (getattr(after, column), after.key)
            where &= Filter(f"({column}, key) {'<' if descending else '>'} (?, ?)", position)
        return self._select(where, f"ORDER BY {column} {direction}, key {direction} LIMIT {size}")

    def in_shard(self, shard: str) -> dict[Address, Row]:
        return {row.address: row for row in self._select(starting("request", shard))}

    def requested_with(self, key: str, program: str, slack: float, most: int) -> list[Row]:
        """Return the rows of up to `most` entries that a program requested along with `key`.

        `history.requested_with` explains the arguments and the order. `key`'s own row is included.
        """
        keys = self._run(lambda db: history.requested_with(db, key, program, slack, most)) or []
        return self.with_keys(keys)

    def with_keys(self, keys: Sequence[str]) -> list[Row]:
        """Return the rows of those of the keys that the index has, in the order given."""
        return [row for each in keys for row in self._select(equal("key", each))]

    def drop_removed(self) -> None:
        """Forget which programs requested entries that are gone, and shrink a mostly empty file."""
        self._run(history.forget_removed_entries)
        self._run(database.shrink)

    def _select(self, where: Filter, ending: str = "") -> list[Row]:
        def select(db: sqlite3.Connection) -> list[Row]:
            found = db.execute(f"SELECT * FROM entries WHERE {where.sql} {ending}", where.values)
            return [self._checked(values) for values in found]

        return self._run(select) or []

    def _checked(self, values: tuple[Any, ...]) -> Row:
        row = Row._make((*values, self.store.root))
        for name, kind in Row.__annotations__.items():
            _require(type(getattr(row, name)) is kind)
        _require(bool(DIGEST.fullmatch(row.key) and DIGEST.fullmatch(row.request)))
        _require(0 <= row.built < _FAR_FUTURE and 0 <= row.last_used < _FAR_FUTURE)
        return row

    def totals(self) -> dict[str, tuple[int, int]]:
        """Return the number of entries and their size in bytes, by target."""
        sql = "SELECT * FROM totals WHERE entries > 0 ORDER BY length(arch), arch"
        return {arch: (entries, size) for arch, entries, size in self._fetch(sql, numbers=2)}

    def total(self) -> tuple[int, int]:
        """Return the number of entries, and their size in bytes."""
        sums = self.totals().values()
        return sum(entries for entries, _ in sums), sum(size for _, size in sums)

    def counters(self) -> dict[str, float]:
        return dict(self._fetch("SELECT * FROM counters", numbers=1))

    def reset_counters(self) -> None:
        """Zero the counts of hits, misses and bypasses, or raise KcacheError."""
        kept = [_COMPLETE, ADVISED]
        self._run(lambda db: db.execute("DELETE FROM counters WHERE name NOT IN (?, ?)", kept))
        if self._is_private and self.store.exists():
            raise KcacheError(f"can't reset the counts: {self.store.root} is read-only or locked")

    def distinct(self, column: str, prefix: str, limit: int) -> list[str]:
        where = starting(column, prefix)
        sql = f"SELECT DISTINCT {column} FROM entries WHERE {where.sql} ORDER BY 1 LIMIT {limit}"
        return [value for (value,) in self._fetch(sql, where.values)]

    def _fetch(self, sql: str, values: Sequence[object] = (), numbers: int = 0) -> list[Any]:
        """Run a query, and check that each row is a name followed by `numbers` numbers."""

        def fetch(db: sqlite3.Connection) -> list[Any]:
            rows = db.execute(sql, values).fetchall()
            for name, *counts in rows:
                _require(isinstance(name, str) and len(counts) == numbers)
                _require(all(isinstance(n, int | float) and 0 <= n < 2**63 for n in counts))
            return rows

        return self._run(fetch) or []

    def check(self) -> None:
        """Check the whole database. As in any query, damage sets `was_corrupt` and rebuilds it."""

        def examine(db: sqlite3.Connection) -> None:
            sums = "SELECT (SELECT total(size) FROM entries) - (SELECT total(size) FROM totals)"
            is_intact = db.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",)
            if not is_intact or db.execute(sums).fetchone()[0]:
                raise DamagedError("the index fails its own check")

        self._run(examine)
        self.counters()

    def refresh(self, addresses: Sequence[Address]) -> None:
        """Update these entries' rows from their files."""
        self._run(lambda db: self._refresh(db, addresses))

    def synchronise(self) -> list[Address]:
        """Update the rows of the entry files that are new, gone or changed in size.

        Return those among them that are damaged. Other files are not read, so their damage is
        missed.
        """
        return self._run(self._synchronise) or []

    def _run(self, action: Callable[[sqlite3.Connection], T]) -> T | None:
        """Return `action(database)`. After a failure, retry with a rebuilt or a fallback database.

        If none is left, raise KcacheError, or return None if the index is read-only.
        """
        while self._openers:
            try:
                if self._db is None:
                    self._db = self._openers[0]()
                    if not self._as_is:
                        self._catch_up(self._db)
                return action(self._db)
            except database.FAILURES as error:
                log.debug("index of %s: %s", self.store.root, error)
                self.close()
                first_damage = database.is_corrupt(error) and not self.was_corrupt
                self.was_corrupt |= first_damage
                if first_damage and not (self._is_private or self._as_is or self.store.is_layer):
                    database.discard(self.store)
                elif len(self._openers) > 1 or self._as_is:
                    del self._openers[0]
                else:
                    raise KcacheError(f"can't read the store {self.store.root}: {error}") from None
        return None

    def _open_own(self) -> sqlite3.Connection:
        if self._as_is and not os.path.exists(database.path_in(self.store)):
            return old_index.as_views(self.store)
        if self.store.is_layer or self._as_is or not self.store.exists():
            path = quote(os.fsencode(database.path_in(self.store)))
            return database.connect(f"file:{path}?mode=ro", 0.02 if self._as_is else 1)
        return database.open_shared(self.store, 3)

    def _open_copy(self) -> sqlite3.Connection:
        """Open a private copy of the index, ignoring any lock.

        A copy taken during a write either fails like a corrupt index, or is corrected afterwards.
        """
        with tempfile.NamedTemporaryFile() as copy:
            shutil.copyfile(database.path_in(self.store), copy.name)
            db = self._open_new()
            with closing(database.connect(copy.name)) as source:
                source.backup(db)
        return db

    def _open_new(self) -> sqlite3.Connection:
        self._is_private = True
        return database.connect("")

    def _catch_up(self, db: sqlite3.Connection) -> None:
        if old_index.is_waiting(self.store):  # first, or its entries would count as used just now
            with database.transaction(db):
                old_index.take_over(db, self.store, remove=not self._is_private)
        if not db.execute("SELECT 1 FROM counters WHERE name = ?", [_COMPLETE]).fetchone():
            self._synchronise(db)
        self._refresh(db, self.store.pending())
        if usage_reader.has_backlog(db, self.store):
            with database.transaction(db):
                usage_reader.catch_up(db, self.store, remove=not self._is_private)

    def _synchronise(self, db: sqlite3.Connection) -> list[Address]:
        damaged = []
        for shard in SHARDS:
            sizes = Counter[Address]()
            for build in self.store.scan(shard):
                sizes[build.entry] += self.store.size(build) or 0
            on_disk = {(address.request, address.key, size) for address, size in sizes.items()}
            where = starting("request", shard)
            sql = f"SELECT request, key, size FROM entries WHERE {where.sql}"
            indexed = set(db.execute(sql, where.values))
            damaged += self._refresh(db, list({Address(*row[:2]) for row in on_disk ^ indexed}))
        with database.transaction(db):
            database.add_to_counter(db, _COMPLETE, 1)
            # Prune goes by the totals, so they are added up again in case they are wrong.
            db.execute("DELETE FROM totals")
            sums = "SELECT arch, count(*), sum(size) FROM entries GROUP BY 1"
            db.execute(f"INSERT INTO totals {sums}")
        return damaged

    def _refresh(self, db: sqlite3.Connection, addresses: Sequence[Address]) -> list[Address]:
        damaged = []
        for start in range(0, len(addresses), PAGE):
            with database.transaction(db):
                for address in addresses[start : start + PAGE]:
                    if not all(map(self.store.owns, self.store.builds(address))):
                        database.drop(db, address.key)
                    elif not database.refresh(db, self.store, address):
                        damaged.append(address)
            if not self._is_private:
                for address in addresses[start : start + PAGE]:
                    self.store.clear_pending(address)
        return damaged
