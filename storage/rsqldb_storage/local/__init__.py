"""The parts of the local `Store`: its topic registry, reads, writes and cleaner."""
