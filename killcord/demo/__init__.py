"""A small fleet of real agent processes against a real monitor."""
