"""Planning a job for workers: where its rows are shuffled, and who owns which keys."""
