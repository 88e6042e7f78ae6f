"""Runs one job on several workers, which take each step together.

The job's own process is the coordinator. It schedules each step, as it does alone, and keeps the files and callbacks
that no worker can reach. Workers read their shards, and run the same topology on the keys that they own. Before an
operator that needs its rows partitioned by key, each sends the others their rows of the step and waits for its own. So
all instances of an operator together get the very batch that it would get in one process.

Each task has an index: `COORDINATOR` is 0, and workers count from 1.
"""

COORDINATOR = 0
