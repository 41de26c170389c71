"""Ways to put a guard in front of an agent's tools. Each framework has a module, and only that module imports it."""

from killcord.adapters.errors import RunKilled

__all__ = ["RunKilled"]
