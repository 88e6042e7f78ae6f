"""Query plans: their nodes, and what can be derived from them."""
