"""All that knows Kafka: the log, its topics, the Faust worker and a local broker."""
