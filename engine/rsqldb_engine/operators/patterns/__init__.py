"""Row pattern recognition, as in `MATCH_RECOGNIZE`."""
