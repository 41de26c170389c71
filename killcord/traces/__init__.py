"""Recorded traffic as events."""

from killcord.traces.reading import read_events

__all__ = ["read_events"]
