"""Kafka's wire formats: requests, replies, record batches, headers and error codes."""
