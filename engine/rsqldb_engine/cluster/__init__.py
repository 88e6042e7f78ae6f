"""One job on several workers, which take each step together.

The job's own process leads. It decides what a step takes, as it does alone, and keeps the files and callbacks that no
worker can reach. Workers read their shards, and run the same topology on the keys that they own. Before an operator
whose keys must meet, each sends the others their rows of the step and waits for its own. So an operator gets, between
all workers, the very batch that it would get in one process.

Those who take part are numbered: `COORDINATOR` is 0, and workers count from 1.
"""

COORDINATOR = 0
