"""(An agent's state, an event, the time) -> findings and decisions. No I/O and no clock."""

from killcord.engine.engine import Engine
from killcord.engine.halts import Halts
from killcord.engine.replay import Replay
from killcord.engine.state import AgentState

__all__ = ["AgentState", "Engine", "Halts", "Replay"]
