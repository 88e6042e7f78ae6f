"""What the server keeps for its HTTP clients: their principals, sessions and event streams."""
