"""Sums of integers, decimals and floats without overflow or rounding."""
