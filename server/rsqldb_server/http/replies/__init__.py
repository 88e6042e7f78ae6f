"""Replies that carry rows or messages."""
