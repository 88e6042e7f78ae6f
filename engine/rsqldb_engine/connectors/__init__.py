"""Where a job's rows come from, and where they go."""
