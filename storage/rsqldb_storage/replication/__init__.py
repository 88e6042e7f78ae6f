"""Keeping a copy of a store in another: roles, epochs, and both ends of the copying. It knows no network."""
