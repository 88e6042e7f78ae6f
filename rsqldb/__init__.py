"""RSQLDB: a SQL stream database."""
