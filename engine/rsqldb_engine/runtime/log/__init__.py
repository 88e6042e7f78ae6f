"""The logs from which a job recovers: its step log and its assignment, and restoring or resetting it from them."""
