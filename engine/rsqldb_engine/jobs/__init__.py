"""A job's life cycle: its thread, restarts and rescaling."""
