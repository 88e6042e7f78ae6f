"""Connectors: each declares the options and capabilities of its tables, and builds their sources and sinks."""
