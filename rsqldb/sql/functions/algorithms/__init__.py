"""Algorithms that the functions in `library/` share: decimals, times, patterns, JSON paths and casts to text."""
