"""The binder: it resolves names and types, and turns syntax trees into logical plans."""
