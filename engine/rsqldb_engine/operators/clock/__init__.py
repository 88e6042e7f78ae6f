"""Conditions that change as the clock moves."""
