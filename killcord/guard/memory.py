"""The policy and the kills on disk, for a guard that starts while the log is out of reach."""

import contextlib
import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from killcord.records.payloads import digest_of
from killcord.records.signing import Envelope


class Remembered(BaseModel):
    v: Literal[1] = 1
    records: list[Envelope]


class Memory:
    """Many agents have nowhere to write. Without this file a guard knows less, and refuses unless it fails open."""

    def __init__(self, folder: Path, deployment: str, agent: str) -> None:
        self._path = folder / "guards" / f"{digest_of(deployment, agent)}.json"
        self._saved: list[Envelope] = []

    def load(self) -> list[Envelope]:
        try:
            return Remembered.model_validate_json(self._path.read_bytes()).records
        except (OSError, ValueError):
            return []

    def save(self, records: list[Envelope]) -> None:
        if records == self._saved:
            return
        self._saved = records
        draft = self._path.with_suffix(f".{os.getpid()}-{id(self)}")
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(Remembered(records=records).model_dump_json())
            draft.replace(self._path)
