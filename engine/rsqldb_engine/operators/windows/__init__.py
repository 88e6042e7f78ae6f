"""Operators that assign rows to windows, and the one that drops late rows."""
