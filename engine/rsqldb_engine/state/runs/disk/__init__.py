"""The files of a run that is on disk, and the cache of their blocks."""
