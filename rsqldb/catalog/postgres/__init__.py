"""The tables of `pg_catalog` and `information_schema`, by which tools for PostgreSQL list what a database has."""
