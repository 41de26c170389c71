"""Validate, run the engine, sign, checkpoint and heartbeat. The Faust worker and `killcord serve` only drive it."""

from killcord.monitor.monitor import Monitor
from killcord.monitor.setup import MonitorSetup

__all__ = ["Monitor", "MonitorSetup"]
