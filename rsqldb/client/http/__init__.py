"""A database in another process, reached over HTTP."""
