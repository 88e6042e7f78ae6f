"""Rejected rows (dead letters): their records, their topic, and the limit on their share."""
