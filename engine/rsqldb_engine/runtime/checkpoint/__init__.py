"""Exactly-once processing: the step log, checkpoints, the commit order and recovery."""
