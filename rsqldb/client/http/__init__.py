"""The HTTP client for a database in another process."""
