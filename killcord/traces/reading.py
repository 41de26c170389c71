"""Trace files as events."""

import gzip
from collections.abc import Iterable, Iterator
from pathlib import Path

from killcord.errors import KillcordError
from killcord.records.events import Event
from killcord.records.wire import BadEvent, parse_event


def read_events(paths: Iterable[Path | str], format: str | None = None) -> Iterator[Event]:
    for path in map(Path, paths):
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield parse_event(line)
                except BadEvent as error:
                    if line.strip():
                        raise KillcordError(f"{path}:{number}: {error}") from None
