"""Operator state: an LSM tree of rows (`IndexedState`) in memory and on disk, and its checkpoints."""
