"""The live page for whoever is on call."""

from killcord.console.app import serving_console

__all__ = ["serving_console"]
