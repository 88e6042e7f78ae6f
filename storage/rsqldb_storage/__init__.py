"""Topics and shards over pluggable storage engines. It knows no schema."""
