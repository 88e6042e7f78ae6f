"""The loop that drives a topology, and what makes it exact through a crash."""
