"""The `jdbc` connector: a table of PostgreSQL or MySQL, as a sink, a bounded source or a lookup table."""
