"""An agent's rate and its rules' statistics over time, as SVG."""

from killcord.lab.charts.drawing import STYLE, Chart, draw
from killcord.lab.charts.timeline import Timeline

__all__ = ["STYLE", "Chart", "Timeline", "draw"]
