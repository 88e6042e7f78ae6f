"""The transformations of a stream, and the operators that run user functions for them."""
