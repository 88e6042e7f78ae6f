"""Binding the clauses of a SELECT: FROM, joins, subqueries, GROUP BY, ORDER BY and VALUES."""
