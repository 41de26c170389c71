"""The agent's side: asked before every tool call, it applies the local rules and obeys the monitor's decisions."""

from killcord.guard.call import GuardedCall
from killcord.guard.errors import Killed, Refused
from killcord.guard.guard import Guard

__all__ = ["Guard", "GuardedCall", "Killed", "Refused"]
