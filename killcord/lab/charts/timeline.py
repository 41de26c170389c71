"""Any number of calls in a bounded number of bins. A bin keeps its highest readings, so no peak is averaged away."""

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from killcord.lab.observer import RAN, READINGS, TS, Floats, Gauged
from killcord.records.findings import SEVERITY, Finding, Response

MAX_BINS: Final = 720
# In seconds. Each divides the next, so bins merge without being split.
WIDTHS: Final = (1, 5, 15, 30, 60, 120, 600, 1800, 3600, 7200, 21_600, 43_200, *(86_400 * 2**n for n in range(8)))

CALLS: Final = TS
"""A bin is laid out like a row, with a count of calls in the place of the time."""


class Mark(NamedTuple):
    ts: float
    call: int
    rule: str
    response: Response
    value: float | None
    """The rule's statistic, if it has one."""
    id: str


class Timeline:
    """
    >>> timeline = Timeline([])
    >>> timeline.add(np.array([[1772442000 + n, 1] for n in range(3600)], dtype=float))
    >>> timeline.width, len(timeline), timeline.bins[0].tolist()
    (5, 720, [5.0, 5.0])
    """

    def __init__(self, rules: list[Gauged]) -> None:
        self.rules = rules
        self.width = WIDTHS[0]
        self.index: NDArray[np.int64] = np.empty(0, np.int64)
        """The bins that have calls, counted from 1970."""
        self.bins: Floats = np.empty((0, READINGS))
        self.first, self.last = np.inf, -np.inf
        self._marks: dict[tuple[str, int], Mark] = {}

    def __len__(self) -> int:
        return len(self.index)

    @property
    def marks(self) -> list[Mark]:
        """Each rule's gravest finding in each bin."""
        return sorted(self._marks.values())

    def add(self, rows: Floats) -> None:
        rows = rows[~np.isnan(rows[:, TS])]
        if not len(rows):
            return
        self.first, self.last = min(self.first, rows[:, TS].min()), max(self.last, rows[:, TS].max())
        width = next((it for it in WIDTHS if self.last // it - self.first // it < MAX_BINS), WIDTHS[-1])
        index = np.concatenate([self.index // (width // self.width), (rows[:, TS] // width).astype(np.int64)])
        rows[:, CALLS] = 1
        self.index, self.bins = _merged(index, np.concatenate([self.bins, rows]) if len(self) else rows)
        if width != self.width:
            self.width, marks, self._marks = width, self.marks, {}
            for mark in marks:
                self._keep(mark)

    def mark(self, finding: Finding) -> None:
        if finding.ts is not None:
            value = finding.evidence.get("statistic", finding.evidence.get("total"))
            self._keep(Mark(finding.ts, finding.call, finding.rule, finding.response, value, finding.id))

    def coarser(self, width: int) -> tuple[NDArray[np.int64], Floats]:
        return _merged(self.index // (width // self.width), self.bins)

    def _keep(self, mark: Mark) -> None:
        key = (mark.rule, int(mark.ts // self.width))
        if key not in self._marks or SEVERITY[mark.response] > SEVERITY[self._marks[key].response]:
            self._marks[key] = mark


def _merged(index: NDArray[np.int64], bins: Floats) -> tuple[NDArray[np.int64], Floats]:
    order = np.argsort(index, kind="stable")
    index, starts = np.unique(index[order], return_index=True)
    bins = bins[order]
    merged = np.fmax.reduceat(bins, starts)
    merged[:, [CALLS, RAN]] = np.add.reduceat(bins[:, [CALLS, RAN]], starts)
    return index, merged
