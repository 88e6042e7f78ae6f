"""A pipeline's sources and sinks."""
