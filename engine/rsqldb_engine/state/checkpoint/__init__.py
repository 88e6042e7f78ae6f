"""Where state is checkpointed: a local RocksDB store, and the job's changelog topic that can rebuild it."""
