"""The Kafka protocol: the server as a cluster of one broker."""
