"""The source and sink for topics, and the message metadata that they read and write."""
