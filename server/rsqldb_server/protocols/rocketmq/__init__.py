"""RocketMQ's remoting protocol: name server and broker on one port. See docs/reference/rocketmq-protocol.md."""
