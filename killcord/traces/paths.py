"""From the paths that a user gives to the traces in them."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from killcord.errors import KillcordError
from killcord.traces.names import file_name

STDIN: Final = Path("-")

_TRACE_FILE: Final = re.compile(r"[^.].*\.(?:jsonl?|ndjson|[ct]sv)(?:\.gz)?", re.IGNORECASE)
_SIDE_FILE: Final = re.compile(r".*\.meta\.json|base_state\.json|sessions-index\.json")
_EVENT_FILE: Final = re.compile(r"(?:.*/)?event-\d{5,}-[0-9a-f-]{8,}\.json(?:\.gz)?|(?:.*/)?events/\d+\.json(?:\.gz)?")


@dataclass
class Trace:
    name: str = ""
    files: list[Path] = field(default_factory=list)
    """More than one only for OpenHands, which writes a file for each event."""
    asked_for: bool = True
    """False for what a folder happened to hold."""

    @property
    def has_event_files(self) -> bool:
        return _is_event_file(self.files[0])


def find_traces(paths: Iterable[Path]) -> list[Trace]:
    """Each trace once, named by as much of its path as tells it from the others."""
    traces: dict[Path, Trace] = {}
    seen: set[str] = set()
    for given in paths:
        path = Path(os.path.expanduser(given))  # noqa: PTH111 - pathlib's raises on a name that is no user's
        if path != STDIN and not path.exists():
            raise KillcordError(f"there is no trace file or folder {path}")
        for file in _files_in(path) if path != STDIN and path.is_dir() else [path]:
            if (real := os.path.realpath(file)) not in seen:
                seen.add(real)
                home = Path(os.path.abspath(file.parent if _is_event_file(file) else file))  # noqa: PTH100
                home = home.parent if home.name == "events" and _is_event_file(file) else home
                traces.setdefault(home, Trace(asked_for=file == path)).files.append(file)
    shared = os.path.commonpath([home.parent for home in traces]) if traces else ""
    for home, trace in traces.items():
        trace.files.sort(key=_natural_order)
        trace.name = "stdin" if trace.files == [STDIN] else file_name(home.relative_to(shared).as_posix())
    return list(traces.values())


def _files_in(folder: Path) -> list[Path]:
    files = sorted(_walk(folder), key=_natural_order)
    if not files:
        raise KillcordError(f"{folder} has no .jsonl, .json or .csv files; name a trace file itself")
    return files


def _walk(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.is_dir():
            if not path.is_symlink():
                yield from _walk(path)
        elif _TRACE_FILE.fullmatch(path.name) and not _SIDE_FILE.fullmatch(path.name) and path.is_file():
            yield path


def _is_event_file(path: Path) -> bool:
    return _EVENT_FILE.fullmatch(path.absolute().as_posix()) is not None


def _natural_order(path: Path) -> str:
    """9 before 10, and a trace before its continuations."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), f"{path.parent}/{file_name(path.name)}")
