"""Recorded traffic as events: from trace files, from OpenTelemetry and from a running deployment."""

from killcord.traces.deployment import read_deployment
from killcord.traces.formats import FORMATS
from killcord.traces.formats.otlp import events_of_otlp
from killcord.traces.reading import read_events

__all__ = ["FORMATS", "events_of_otlp", "read_deployment", "read_events"]
