"""Carries a query's rows from its job to the caller."""
