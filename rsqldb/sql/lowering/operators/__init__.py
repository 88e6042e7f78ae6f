"""Lowers the plan nodes that keep state."""
