"""Subscribing to alerts, and delivering them to people."""

from killcord.alerts.filters import Filter, Severity, severity_of
from killcord.alerts.subscription import Subscription, subscribe
from killcord.records.findings import Alert, Finding, Resolution

__all__ = ["Alert", "Filter", "Finding", "Resolution", "Severity", "Subscription", "severity_of", "subscribe"]
