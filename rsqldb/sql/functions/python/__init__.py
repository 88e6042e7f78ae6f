"""The kernel that calls a Python function or aggregate, and converts its results."""
