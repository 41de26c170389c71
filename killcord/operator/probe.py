"""The agent that drills are run on."""

from typing import Final

PROBE_AGENT: Final = "killcord-drill"
