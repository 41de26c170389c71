"""A hook for Claude Code.

It starts twice for every tool call, so what it runs then (`hook`, `client` and `launch`) imports only the standard
library, and leaves all judging to the monitor's HTTP API.
"""
