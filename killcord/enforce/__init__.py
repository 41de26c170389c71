"""Stops that need no cooperation from the agent: a supervisor, an enforcer, and quarantine."""
