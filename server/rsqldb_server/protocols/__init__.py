"""The Kafka, MQTT and RocketMQ wire protocols, over the database's own topics. Each has a `server.serve(listener)`."""
