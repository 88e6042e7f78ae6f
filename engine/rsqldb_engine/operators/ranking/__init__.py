"""The operators for the first rows of each partition."""
