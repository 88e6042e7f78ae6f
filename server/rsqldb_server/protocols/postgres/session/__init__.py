"""What a client's statements do: its settings, transactions, prepared statements, portals and COPY."""
