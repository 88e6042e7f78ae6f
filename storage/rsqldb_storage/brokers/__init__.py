"""Outside brokers as stores. Each implements `broker.Broker`; what they share is written once, above that."""

BROKERS = ("rocketmq", "kafka", "pulsar")
"""Each is a package here."""
