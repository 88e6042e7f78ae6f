"""Readers of requests' bodies."""
