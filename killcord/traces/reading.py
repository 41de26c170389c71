"""Trace files, in any format, as one stream of events."""

import io
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

from killcord.errors import KillcordError
from killcord.records.events import Call, Event
from killcord.records.wire import BadEvent
from killcord.traces.formats import FORMATS, Unrecognised, open_trace, openhands
from killcord.traces.ordering import in_time_order
from killcord.traces.paths import STDIN, Trace, find_traces
from killcord.traces.source import Source
from killcord.traces.streams import unpacked

_log = logging.getLogger(__name__)

Warn = Callable[[str], None]
Progress = Callable[[str, float | None], None]
"""Told what is being done, and the share of it that is done if that is known."""


def read_events(
    paths: Iterable[Path | str] | Path | str,
    format: str | None = None,
    *,
    agent: str | None = None,
    warn: Warn = _log.warning,
    progress: Progress = lambda stage, share: None,
) -> Iterator[Event]:
    """The events in files, folders or `-` for standard input, in time order per agent and in bounded memory.

    `format` is one of `FORMATS`, and without it each file's is recognised. `agent` names the agent of every event that
    has no `agent` field. What cannot be read raises `KillcordError`, with the file and the line.
    """
    if format is not None and format not in FORMATS:
        raise KillcordError(f"there is no format named {format}; choose from {', '.join(FORMATS)}")
    traces = find_traces(map(Path, [paths] if isinstance(paths, Path | str) else paths))
    return _Reading(traces, format, agent, warn, progress).events()


class _Reading:
    def __init__(self, traces: list[Trace], format: str | None, agent: str | None, warn: Warn, progress: Progress):
        self._traces, self._format, self._agent, self._warn, self._progress = traces, format, agent, warn, progress
        self._size = sum(file.stat().st_size for trace in traces for file in trace.files if file != STDIN)
        self._folders = {folder for trace in traces for folder in trace.files[0].absolute().parents}
        self._done = 0
        self._needs_sorting = len(traces) > 1

    def events(self) -> Iterator[Event]:
        traces: Iterator[Iterator[Event]] = map(self._read, self._traces)
        if not self._needs_sorting and self._traces:
            # One file of killcord's own events is taken as it is, which lets it stream. Its start shows the format.
            rest = next(traces)
            events = chain(list(islice(rest, 1)), rest)
            if not self._needs_sorting:
                return events
            traces = iter([events])
        return in_time_order(traces, lambda share: self._progress("Going through the events", share))

    def _read(self, trace: Trace) -> Iterator[Event]:
        file = trace.files[0]
        source = Source(label=_label(file), name=trace.name, path=file, agent=self._agent, on_warning=self._warn)
        try:
            with self._events_of(trace, source) as events:
                for event in events:
                    yield event
                    if isinstance(event, Call):
                        break
                else:
                    self._warn(f"{_label(file.parent if trace.has_event_files else file)}: it has no tool calls")
                yield from events
            self._mention_sub_agents(file)
        except Unrecognised as error:
            if trace.asked_for:
                raise KillcordError(f"{source.label}: {error}") from None
            source.warn("left out, as it is not a trace")
        except BadEvent as error:
            raise KillcordError(f"{source.place}: {error}") from None
        except RecursionError:
            raise KillcordError(f"{source.place}: the JSON is nested too deeply") from None

    def _mention_sub_agents(self, file: Path) -> None:
        """Claude Code keeps them in a folder beside the session's file."""
        folder = file.parent / file.stem / "subagents"
        if folder.is_dir() and folder.absolute() not in self._folders:
            self._warn(f"{file}: its sub-agents were not read; to include them, add {folder}")

    @contextmanager
    def _events_of(self, trace: Trace, source: Source) -> Iterator[Iterator[Event]]:
        if trace.has_event_files:
            self._needs_sorting = True
            yield openhands.read(self._records_in(trace.files, source), source)
            return
        with self._opened(trace.files[0], source):
            format, events = open_trace(source, self._format)
            self._needs_sorting |= format != "killcord"
            yield events

    def _records_in(self, files: list[Path], source: Source) -> Iterator[Any]:
        for file in files:
            with self._opened(file, source):
                yield from source.json_values(source.next_filled_line())

    @contextmanager
    def _opened(self, path: Path, source: Source) -> Iterator[None]:
        with nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as file:
            source.label, source.line = _label(path), 0
            source.stream = unpacked(cast("io.BufferedIOBase", file), self._advance, source.warn)
            yield

    def _advance(self, size: int) -> None:
        self._done += size
        self._progress("Reading", self._done / self._size if 0 < self._done <= self._size else None)


def _label(path: Path) -> str:
    return "stdin" if path == STDIN else str(path)
