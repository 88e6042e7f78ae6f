"""The client side: `connect()`, and the embedded and HTTP clients behind it and the command line."""
