"""Properties that are derived bottom-up from a plan: changelog mode, keys, time attributes and lineage."""
