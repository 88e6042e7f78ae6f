"""The intermediate representation: expressions, table definitions and plans, all as plain data."""
