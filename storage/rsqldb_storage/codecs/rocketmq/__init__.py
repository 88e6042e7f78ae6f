"""The bytes of RocketMQ's remoting protocol, for our client and our server alike. Nothing here does I/O."""
