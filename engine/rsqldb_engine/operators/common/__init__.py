"""Building blocks that several operators share: grouping, ranking, timers and common kinds of state."""
