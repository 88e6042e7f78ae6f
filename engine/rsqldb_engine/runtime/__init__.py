"""The runtime: the step loop that drives a topology, and the step log and checkpoints that make it exactly-once."""
