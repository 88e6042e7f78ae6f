"""The binary formats of stored messages and metadata."""
