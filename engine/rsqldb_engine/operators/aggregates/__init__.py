"""Aggregation: by group, by pane and by session, all on one set of accumulators."""
