"""The catalog of tables, views and topics, and how DDL statements define them."""
