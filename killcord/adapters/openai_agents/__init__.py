"""The OpenAI Agents SDK: `agent = protect(Agent(...), guard)`."""

from killcord.adapters.errors import needing

with needing("openai-agents"):
    from killcord.adapters.openai_agents.agent import protect

__all__ = ["protect"]
