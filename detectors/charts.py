"""The two control charts behind the rules on rates. Each is a step from one value to the next, and holds no state."""

from dataclasses import dataclass, field
from math import sqrt


@dataclass(slots=True)
class EwmaChart:
    """Smooth a series, so that a shift stands out from the noise (Roberts, 1959).

        smoothed = smoothed + weight * (x - smoothed)

    Of each standard deviation in independent inputs, `noise` is left. Alarm when the smoothed value is over L of those:

    >>> chart, smoothed = EwmaChart(weight=0.4), 0.0
    >>> [round((smoothed := chart.step(smoothed, z)) / chart.noise, 1) for z in (1, -1, 3, 3, 3)]
    [0.8, -0.3, 2.2, 3.7, 4.6]
    """

    weight: float
    noise: float = field(init=False)

    def __post_init__(self) -> None:
        self.noise = sqrt(self.weight / (2 - self.weight))

    def step(self, smoothed: float, x: float) -> float:
        return smoothed + self.weight * (x - smoothed)

    def repeat(self, smoothed: float, x: float, times: int) -> float:
        """Many steps with the same input, at the cost of one."""
        return x + (smoothed - x) * (1 - self.weight) ** times

    def needed(self, smoothed: float, target: float) -> float:
        """The input that would take the chart to `target`."""
        return smoothed + (target - smoothed) / self.weight


@dataclass(slots=True)
class CusumChart:
    """Catch a small excess that keeps going (Page, 1954).

        excess = max(0, excess + z - slack)

    Alarm when the excess is over h. One spike drains away. A steady lean adds up:

    >>> chart, excess = CusumChart(slack=0.5), 0.0
    >>> [excess := chart.step(excess, z) for z in (2, -2, 1.5, 1.5, 1.5)]
    [1.5, 0.0, 1.0, 2.0, 3.0]
    """

    slack: float

    def step(self, excess: float, z: float) -> float:
        return max(0.0, excess + z - self.slack)

    def repeat(self, excess: float, z: float, times: int) -> float:
        """Many steps with the same input, at the cost of one."""
        return max(0.0, excess + (z - self.slack) * times)

    def needed(self, excess: float, target: float) -> float:
        """The input that would take the chart to `target`."""
        return target - excess + self.slack
