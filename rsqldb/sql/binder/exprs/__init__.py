"""Binding expressions: scalars, literals, and calls of aggregate, window and Python functions."""
