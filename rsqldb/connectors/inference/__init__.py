"""Inferring a table's columns from its files or messages, for `FROM 'file'`, `CREATE TABLE` and `\\peek`."""
