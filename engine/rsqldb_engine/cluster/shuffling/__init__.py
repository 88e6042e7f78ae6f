"""Repartitioning rows among a job's tasks, and the transport that carries them."""
