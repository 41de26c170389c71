"""A stream-processing anomaly detector and kill switch for AI agents."""
