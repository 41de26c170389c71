"""Tune a policy, attack it, and see why it fired. All of it works in a notebook, with no server and no keys."""

from killcord.lab.attacks import Attack, Play, Victim, attack, fastest_unseen_drift, play, read_truth
from killcord.lab.comparison import Comparison, compare
from killcord.lab.reports import report
from killcord.lab.runs import Run, Statistics, Steps, replay
from killcord.lab.tuning import Tuning, tune

__all__ = [
    "Attack",
    "Comparison",
    "Play",
    "Run",
    "Statistics",
    "Steps",
    "Tuning",
    "Victim",
    "attack",
    "compare",
    "fastest_unseen_drift",
    "play",
    "read_truth",
    "replay",
    "report",
    "tune",
]
