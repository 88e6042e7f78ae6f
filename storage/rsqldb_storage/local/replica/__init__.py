"""A store's role as leader or follower, which every write passes. `rsqldb_storage.replication` copies the log."""
