"""Messages to columns, and back."""
