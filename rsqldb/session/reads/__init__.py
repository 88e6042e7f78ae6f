"""Reads that start no job, as they are answered from row caches."""
