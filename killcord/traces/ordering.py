"""Putting any number of events in time order, on disk."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Final

from killcord.errors import KillcordError
from killcord.records.events import Event
from killcord.records.wire import dump_event, parse_event

_PROGRESS_EVERY: Final = 1000


def in_time_order(traces: Iterable[Iterable[Event]], progress: Callable[[float], None]) -> Iterator[Event]:
    """An event without a time stays behind its agent's previous one, and ties keep their order.

    A merge would not do, because a file is in order only for each agent, and spans and spreadsheets not even that.
    """
    try:
        # With no name, SQLite keeps a small cache, and the rest in a private file that is never left behind.
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            database.execute("CREATE TABLE events (ts REAL, event BLOB)")
            total = database.executemany("INSERT INTO events VALUES (?, ?)", _rows(traces)).rowcount
            for done, (raw,) in enumerate(database.execute("SELECT event FROM events ORDER BY ts, rowid")):
                if not done % _PROGRESS_EVERY:
                    progress(done / total)
                yield parse_event(raw)
    except sqlite3.OperationalError as error:
        raise KillcordError(f"cannot sort the events: {error}; set TMPDIR to a folder with room for them") from None


def _rows(traces: Iterable[Iterable[Event]]) -> Iterator[tuple[float, bytes]]:
    for trace in traces:
        clocks: dict[str, float] = {}
        for event in trace:
            if event.ts is not None:
                clocks[event.agent] = event.ts
            yield clocks.get(event.agent, 0.0), dump_event(event)
