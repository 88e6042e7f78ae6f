"""Clients for PostgreSQL and MySQL, which the `jdbc` and CDC connectors share."""
