"""Reading a job's sources: picking each step's batch, and assigning watermarks."""
