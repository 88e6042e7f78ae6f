"""What a table's options mean: its sources and sinks."""
