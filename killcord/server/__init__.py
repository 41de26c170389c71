"""The HTTP face of a log: the embedded monitor's, or a gateway to Kafka."""
