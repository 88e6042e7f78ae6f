"""The joins."""
