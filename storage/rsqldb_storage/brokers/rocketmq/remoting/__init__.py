"""The client of RocketMQ's remoting protocol: connections, credentials and retries."""
