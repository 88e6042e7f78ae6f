"""The engine's sources and sinks. `protocols.py` has their interfaces."""
