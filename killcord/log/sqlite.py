"""The log in one SQLite file, with one partition. It also holds the embedded monitor's checkpoint."""

import sqlite3
import threading
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Final

from killcord.errors import KillcordError
from killcord.log.protocol import COMPACTED, FOLLOW_WAIT, RETENTION, Entry, LogUnavailable, Record, Topic

FORMAT: Final = 1

_SCHEMA: Final = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (
    topic TEXT NOT NULL, position INTEGER NOT NULL, ts REAL NOT NULL, key BLOB NOT NULL, value BLOB NOT NULL,
    proof BLOB, PRIMARY KEY (topic, position)
);
CREATE TABLE IF NOT EXISTS topics (topic TEXT PRIMARY KEY, next INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS checkpoint (key TEXT PRIMARY KEY, value BLOB NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_BATCH: Final = 1000
_BATCH_BYTES: Final = 8_000_000
_COMPACTION_LAG: Final = 600
_PRUNE_BATCH: Final = 20_000


class SqliteLog:
    def __init__(self, path: Path | str) -> None:
        self._path = path
        self._appended = threading.Condition()
        try:
            if path != ":memory:":
                Path(path).touch(mode=0o600)  # it holds canaries and agents' data
            self._database = sqlite3.connect(path, timeout=10, isolation_level=None, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise LogUnavailable(f"cannot open {path}: {error}") from None
        with self._use() as database:
            (found,) = database.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise KillcordError(f"{path} has format {found}, from a newer killcord; upgrade to open it")
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = FULL")
            if found == 0:
                database.executescript(_SCHEMA)

    def partitions(self) -> int:
        return 1

    def append(self, records: Sequence[Record]) -> None:
        with self._transaction() as database:
            self._insert(database, records)

    def offsets(self, topic: Topic, *, since: float | None = None) -> dict[int, int]:
        with self._use() as database:
            row = None
            if since is not None:
                query = "SELECT position FROM entries WHERE topic = ? AND ts >= ? ORDER BY position LIMIT 1"
                row = database.execute(query, [topic, since]).fetchone()
            row = row or database.execute("SELECT next FROM topics WHERE topic = ?", [topic]).fetchone()
            return {0: row[0] if row else 0}

    def read(self, topic: Topic, start: Mapping[int, int] | None = None) -> Generator[Entry, None, None]:
        position, end = (start or {}).get(0, 0), self.offsets(topic)[0]
        while position < end and (batch := self.fetch(topic, position)):
            yield from (entry for entry in batch if entry.offset < end)
            position = batch[-1].offset + 1

    def follow(self, topic: Topic, start: Mapping[int, int]) -> Generator[list[Entry], None, None]:
        position = start.get(0, 0)
        while True:
            if batch := self.fetch(topic, position, wait=FOLLOW_WAIT):
                position = batch[-1].offset + 1
            yield batch

    def fetch(self, topic: Topic, position: int, *, wait: float = 0) -> list[Entry]:
        """The next batch. An append from this process ends the wait at once; one from another is found after it."""
        query = "SELECT 0, position, ts, key, value, proof FROM entries WHERE topic = ? AND position >= ? ORDER BY 2"
        with self._use() as database:
            if wait:
                self._appended.wait_for(lambda: self.offsets(topic)[0] > position, wait)
            batch, size = [], 0
            for row in database.execute(f"{query} LIMIT {_BATCH}", [topic, position]):
                batch.append(entry := Entry(*row))
                if (size := size + len(entry.value)) > _BATCH_BYTES:
                    break
            return batch

    def load_checkpoint(self) -> dict[str, bytes]:
        with self._use() as database:
            return dict(database.execute("SELECT key, value FROM checkpoint"))

    def save_checkpoint(self, rows: Mapping[str, bytes | None], records: Sequence[Record] = ()) -> None:
        """With the records that it follows from, all or nothing."""
        with self._transaction() as database:
            self._insert(database, records)
            database.executemany("REPLACE INTO checkpoint VALUES (?, ?)", [row for row in rows.items() if row[1]])
            database.executemany("DELETE FROM checkpoint WHERE key = ?", [[key] for key in rows if rows[key] is None])

    def prune(self, now: float, *, judged: int) -> bool:
        """Apply retention to a batch, and return whether more may be due. Events from `judged` on are always kept."""
        with self._transaction() as database:
            dropped = [
                database.execute(
                    "DELETE FROM entries WHERE rowid IN (SELECT rowid FROM entries WHERE topic = ? AND position < ?"
                    " ORDER BY position LIMIT ?) AND ts < ?",
                    [topic, judged if topic is Topic.EVENTS else 2**62, _PRUNE_BATCH, now - seconds],
                ).rowcount
                for topic, seconds in RETENTION.items()
            ]
        return _PRUNE_BATCH in dropped

    def compact(self, now: float) -> None:
        with self._transaction() as database:
            for topic in COMPACTED:
                database.execute(
                    "DELETE FROM entries WHERE topic = ?1 AND ts < ?2 AND position NOT IN"
                    " (SELECT max(position) FROM entries WHERE topic = ?1 GROUP BY key)",
                    [topic, now - _COMPACTION_LAG],
                )

    def close(self) -> None:
        with self._appended:
            self._database.close()

    def _insert(self, database: sqlite3.Connection, records: Sequence[Record]) -> None:
        for topic in {record.topic for record in records}:
            row = database.execute("SELECT next FROM topics WHERE topic = ?", [topic]).fetchone()
            start, ts = (row[0] if row else 0), time.time()
            mine = [record for record in records if record.topic == topic]
            database.executemany(
                "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)",
                [(topic, start + n, ts, record.key, record.value, record.proof) for n, record in enumerate(mine)],
            )
            database.execute("REPLACE INTO topics VALUES (?, ?)", [topic, start + len(mine)])
        self._appended.notify_all()

    @contextmanager
    def _use(self) -> Iterator[sqlite3.Connection]:
        with self._appended:
            try:
                yield self._database
            except sqlite3.Error as error:
                raise LogUnavailable(f"cannot use {self._path}: {error}") from None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._use() as database, database:
            database.execute("BEGIN IMMEDIATE")
            yield database
