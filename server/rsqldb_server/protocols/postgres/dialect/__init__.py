"""Translates the SQL that PostgreSQL's clients send into ours."""
