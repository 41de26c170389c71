"""Tune a policy, attack it, and see why it fired."""
