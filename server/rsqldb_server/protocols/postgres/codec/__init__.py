"""The encoding of messages, values and rows."""
