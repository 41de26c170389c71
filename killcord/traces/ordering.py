"""Putting any number of events in time order, on disk."""

import pickle
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import fields
from operator import attrgetter
from typing import Any, Final, get_args

from killcord.errors import KillcordError
from killcord.records.events import Event, FoldedCall

_PROGRESS_EVERY: Final = 1000

_KINDS: Final[dict[str, Any]] = {kind.__name__: kind for kind in (FoldedCall, *get_args(Event))}
_FIELDS: Final = {name: [field.name for field in fields(kind)] for name, kind in _KINDS.items()}
_VALUES: Final = {name: attrgetter(*names) for name, names in _FIELDS.items()}


def in_time_order(traces: Iterable[Iterable[Event]], progress: Callable[[float], None]) -> Iterator[Event]:
    """An event without a time stays behind its agent's previous one, and ties keep their order.

    A merge would not do, because a file is in order only for each agent, and spans and spreadsheets not even that.
    """
    try:
        # With no name, SQLite keeps a small cache, and the rest in a file that no other process can open.
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            database.execute("CREATE TABLE events (ts REAL, kind TEXT, fields BLOB)")
            total = database.executemany("INSERT INTO events VALUES (?, ?, ?)", _rows(traces)).rowcount
            for done, (kind, raw) in enumerate(database.execute("SELECT kind, fields FROM events ORDER BY ts, rowid")):
                if not done % _PROGRESS_EVERY:
                    progress(done / total)
                yield _KINDS[kind](**dict(zip(_FIELDS[kind], pickle.loads(raw), strict=True)))
    except sqlite3.OperationalError as error:
        raise KillcordError(f"cannot sort the events: {error}; set TMPDIR to a folder with room for them") from None


def _rows(traces: Iterable[Iterable[Event]]) -> Iterator[tuple[float, str, bytes]]:
    for trace in traces:
        clocks: dict[str, float] = {}
        for event in trace:
            if event.ts is not None:
                clocks[event.agent] = event.ts
            # Bare values cost far less than JSON, which would be checked a second time.
            kind = type(event).__name__
            yield clocks.get(event.agent, 0.0), kind, pickle.dumps(_VALUES[kind](event))
