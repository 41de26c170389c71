"""Faults on real processes and real Kafka, and the checks that the promises held through them."""
