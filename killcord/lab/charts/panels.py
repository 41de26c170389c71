"""What a chart shows: a panel for the rate and its baselines, and one for each rule against its threshold."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Final, NamedTuple

import numpy as np

from killcord.lab.charts.timeline import CALLS, WIDTHS, Mark, Timeline
from killcord.lab.observer import RAN, Floats, Gauged, readings_in
from killcord.limits.limit import Limit
from killcord.records.payloads import shorten
from killcord.records.times import format_duration

MAX_RULES: Final = 6

_STATISTICS: Final = {
    "ewma": "EWMA z-score, against a baseline that adapts",
    "cusum": "CUSUM, against an anchored baseline",
}
_BASELINES: Final = {"ewma": "adaptive baseline", "cusum": "anchored baseline"}
_CALLS_PER_BAR: Final = 40  # with fewer, chance hides the trend
_FEWEST_BARS: Final = 24
_MOST_BARS: Final = 300
_LONGEST_JOIN: Final = 600  # seconds; a line is broken over a longer silence
_HIGHEST: Final = 3  # thresholds; a statistic that climbs further leaves the panel, which keeps the crossing legible


class Line(NamedTuple):
    """NaN breaks it."""

    times: Floats
    values: Floats
    look: str
    label: str = ""


class Bars(NamedTuple):
    edges: Floats
    values: Floats
    look: str
    label: str = ""


@dataclass
class Panel:
    name: str
    caption: str
    top: float
    bars: list[Bars] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    rule: Gauged | None = None
    """The rule whose statistic it shows."""
    peak: float = 0.0


def panels_of(timeline: Timeline) -> list[Panel]:
    """Rules that fired are drawn first if there is no room for all."""
    readings = [(rule, readings_in(timeline.bins, place)) for place, rule in enumerate(timeline.rules)]
    seen = [(rule, values) for rule, values in readings if not np.isnan(values).all()]
    fired = {mark.rule for mark in timeline.marks}
    chosen = {rule.name for rule, _ in sorted(seen, key=lambda pair: pair[0].name not in fired)[:MAX_RULES]}
    panels = [overall := _rate_panel(timeline)]
    overall.marks = [mark for mark in timeline.marks if mark.rule not in chosen]
    for rule, (rate, baseline, statistic, threshold) in (pair for pair in seen if pair[0].name in chosen):
        if not isinstance(rule, Limit):
            home = overall
            if rule.tools != ("*",) or rule.scope == "session":
                home = Panel(rule.name, f"calls a minute{_reach(rule)}", _highest(rate))
                home.lines.append(_line(timeline, rate, "rate"))
                panels.append(home)
            if _highest(baseline):
                label = _BASELINES.get(rule.kind, "baseline")
                home.lines.append(_line(timeline, np.where(baseline > 0, baseline, np.nan), rule.kind, label))
                home.top = max(home.top, _highest(baseline))
        panels.append(_rule_panel(timeline, rule, statistic, threshold))
    return panels


def span_of(timeline: Timeline) -> tuple[float, float]:
    return float(timeline.index[0] * timeline.width), float((timeline.index[-1] + 1) * timeline.width)


def _rate_panel(timeline: Timeline) -> Panel:
    start, end = span_of(timeline)
    width = next(_bar_widths(timeline, end - start), WIDTHS[-1])
    index, bins = timeline.coarser(width)
    counts = np.zeros((index[-1] - index[0] + 1, 2))
    counts[index - index[0]] = bins[:, [CALLS, RAN]]
    edges = (np.arange(index[0], index[-1] + 2) * float(width)).clip(start, end)
    # A sliver at either end joins its neighbour, or one call would make a rate.
    kept = np.flatnonzero((edges - start >= width / 2) & (end - edges >= width / 2))
    edges, counts = np.array([start, *edges[kept], end]), np.add.reduceat(counts, [0, *kept])
    attempted, ran = counts.T * 60 / np.diff(edges)
    bars = [Bars(edges, attempted, "refused", "refused")] if (attempted > ran).any() else []
    caption = f"calls a minute, in bars of {format_duration(width)}"
    return Panel("rate", caption, _highest(attempted), [*bars, Bars(edges, ran, "ran")])


def _bar_widths(timeline: Timeline, span: float) -> Iterator[int]:
    """Those that leave enough calls in a bar, or are the last to leave enough bars."""
    calls = timeline.bins[:, CALLS].sum()
    for width, wider in pairwise(WIDTHS):
        if width >= timeline.width and span / width <= _MOST_BARS:
            filled = len(np.unique(timeline.index // (width // timeline.width)))
            if calls / filled >= _CALLS_PER_BAR or span / wider < _FEWEST_BARS:
                yield width


def _rule_panel(timeline: Timeline, rule: Gauged, statistic: Floats, thresholds: Floats) -> Panel:
    marks = [mark for mark in timeline.marks if mark.rule == rule.name]
    threshold, peak = _highest(thresholds), max(_highest(statistic), *(mark.value or 0 for mark in marks), 0)
    if isinstance(rule, Limit):
        caption, bound = f"hard limit, {rule.sum or 'calls'} in any {format_duration(rule.per)}", "limit"
    else:
        caption, bound = _STATISTICS.get(rule.kind, rule.kind), "threshold"
    lines = [
        _line(timeline, statistic, rule.kind),
        Line(np.array(span_of(timeline)), np.full(2, threshold), "threshold", f"{bound} {threshold:,.6g}"),
    ]
    top = max(threshold, min(peak, _HIGHEST * threshold)) or peak
    return Panel(rule.name, caption + _reach(rule), top, lines=lines, marks=marks, rule=rule, peak=peak)


def _reach(rule: Gauged) -> str:
    tools = "" if rule.tools == ("*",) else f", for {shorten(', '.join(rule.tools), 24)}"
    return tools + (", in the busiest session" if rule.scope == "session" else "")


def _line(timeline: Timeline, values: Floats, look: str, label: str = "") -> Line:
    known = ~np.isnan(values)
    times, values = (timeline.index[known] + 0.5) * timeline.width, values[known]
    breaks = np.flatnonzero(np.diff(times) > max(_LONGEST_JOIN, 3 * timeline.width)) + 1
    return Line(np.insert(times, breaks, np.nan), np.insert(values, breaks, np.nan), look, label)


def _highest(values: Floats) -> float:
    return float(np.fmax.reduce(values, initial=0))
