"""User-defined functions: calling them, typing their results, storing their state and fingerprinting them."""
