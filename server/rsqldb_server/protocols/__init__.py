"""The wire protocols of Kafka, MQTT, RocketMQ and PostgreSQL. Each has a `server.serve(listener)`."""
