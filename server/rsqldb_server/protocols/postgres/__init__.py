"""PostgreSQL's wire protocol, version 3.0, by which its drivers and tools run SQL."""
