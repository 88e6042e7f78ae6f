"""The operators. Each is a few hooks, which one loop drives."""
