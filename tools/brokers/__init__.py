"""Real RocketMQ, Kafka and Pulsar on loopback, for the tests, the benchmarks and anyone who wants to try."""
