"""Aggregates over hopping, cumulating and session windows."""
