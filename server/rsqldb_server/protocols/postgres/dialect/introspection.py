"""Stands in for the one query of a driver that needs more than a translation: asyncpg's description of types."""

_TYPE_TREE = "WITH RECURSIVE typeinfo_tree("
_TYPES = """
SELECT t.oid, 'pg_catalog' AS ns, t.typname AS name, ENCODE(t.typtype, 'UTF-8') AS kind, NULL::bigint AS basetype,
    t.typelem AS elemtype, ENCODE(e.typdelim, 'UTF-8') AS elemdelim, NULL::bigint AS range_subtype,
    NULL::text AS attrtypoids, NULL::text AS attrnames, 0 AS depth, NULL::text AS basetype_name,
    e.sqlname AS elemtype_name, NULL::text AS range_subtype_name
FROM pg_type AS t LEFT JOIN pg_type AS e ON e.oid = t.typelem
WHERE t.oid = ANY($1::oid[])
"""
"""Our types are all built in, so none is made of others that the driver would have to learn first."""


def replaced(text: str) -> str:
    return _TYPES if text.lstrip().startswith(_TYPE_TREE) else text
