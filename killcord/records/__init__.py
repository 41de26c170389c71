"""The wire format: events, findings, control records and their signatures."""
