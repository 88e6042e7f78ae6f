"""The wire format of RocketMQ's remoting protocol, which our client and our server share. Nothing here does I/O."""
