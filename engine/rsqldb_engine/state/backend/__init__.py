"""The local state backend: each job's blobs in one RocksDB database."""
