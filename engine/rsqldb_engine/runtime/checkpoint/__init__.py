"""Taking checkpoints, and the order in which steps and checkpoints become durable."""
