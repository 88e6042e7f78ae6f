"""PostgreSQL's names for types, and casts to them."""

from typing import NamedTuple

from rsqldb.catalog.describing import type_text
from rsqldb.catalog.postgres.rows import CLASS_OIDS, SCHEMA
from rsqldb.catalog.postgres.types import BY_NAME, BY_OID, PgType
from rsqldb.sql.parser.values import literal_of
from rsqldb_server.protocols.postgres.codec.reading import read_text
from rsqldb_server.protocols.postgres.dialect.functions import catalog_value
from rsqldb_server.protocols.postgres.dialect.rendering import Rendered, sql, string, template
from rsqldb_server.protocols.postgres.dialect.tokens import Token, Tokens, at, keys

_NAMES = {each.sql_name: each for each in BY_OID.values()} | BY_NAME
_NAMES |= {"int": BY_NAME["int4"], "decimal": BY_NAME["numeric"], "float": BY_NAME["float8"]}
_OWN_NAMES = ("char", "character", "character varying", "varchar", "timestamp", "time", "numeric", "decimal")
"""With a size in parentheses, these mean the same in our SQL."""
_OBJECT_NAMES = {
    "regclass": ("pg_class", "relname"),
    "regtype": ("pg_type", "sqlname"),
    "regnamespace": ("pg_namespace", "nspname"),
}


class TypeName(NamedTuple):
    end: int
    """The index of the token after it."""
    tokens: list[Token]
    """In our SQL."""
    pg: PgType | None = None


def read_type(tokens: Tokens, start: int) -> TypeName:
    """A name that PostgreSQL does not have is left to our own parser."""
    start += 2 * (keys(tokens, start, 2) == "pg_catalog .")
    first = at(tokens, start)
    length = next((count for count in (4, 2) if keys(tokens, start, count) in _NAMES), 1)
    length = min(length, len(tokens) - start)
    name, end = keys(tokens, start, length) or first.text, start + length
    pg, written = _NAMES.get(name), list(tokens[start:end])
    if pg is None or (name == "interval" and at(tokens, end).key in ("day", "year", "month", "hour", "minute")):
        return TypeName(end, written)
    size = [tokens[end]] if at(tokens, end).key == "(" else []
    end += len(size)
    if size and name == "float":
        bits = at(size[0].items, 0).text
        pg, size = BY_NAME["float4"] if len(bits) < 3 and bits.isdecimal() and int(bits) <= 24 else pg, []
    if size and keys(tokens, end + 1, 2) == "time zone":
        pg, end = BY_NAME["timestamptz"] if (name, tokens[end].key) == ("timestamp", "with") else pg, end + 3
    if keys(tokens, end, 2) == "with local":
        return TypeName(end, [*written, *size])
    is_own = size and name in _OWN_NAMES and pg.name != "timestamptz"
    ours = [*written, *size] if is_own else [Token("sql", type_text(pg.type), first.start), *size]
    if at(tokens, end).key == "[" and not tokens[end].items:
        return TypeName(end + 1, template("ARRAY<$1>", ours), BY_OID.get(pg.array_oid))
    return TypeName(end, ours, pg)


def cast(value: Tokens, to: TypeName) -> list[Token]:
    """The result is one operand."""
    text = value[0].text if [token.kind for token in value] == ["string"] else None
    if (name := keys(to.tokens, 0, 1)) in _OBJECT_NAMES:
        return _object_cast(name, value, text)
    if text is not None and to.pg:
        if to.pg.name in ("interval", "bytea", "bool"):
            return sql(literal_of(read_text(text, to.pg)))
        if to.pg.element:
            items = read_text(text, to.pg)
            value = sql(literal_of(items))
        elif Rendered(to.tokens).text == type_text(to.pg.type) and to.pg.category == "S":
            return list(value)
    return template("CAST($1 AS $2)", value, to.tokens)


def _object_cast(to: str, value: Tokens, text: str | None) -> list[Token]:
    """A name gives its oid, and an oid its name."""
    table, column = _OBJECT_NAMES[to]
    if text is None or text.isdigit():
        return catalog_value(table, "oid", column, value)
    name = text.removeprefix("pg_catalog.").removeprefix(f"{SCHEMA}.").strip('"')
    if to == "regclass" and name in CLASS_OIDS:
        return sql(str(CLASS_OIDS[name]))
    if to == "regtype" and name in _NAMES:
        return sql(str(_NAMES[name].oid))
    return catalog_value(table, f"LOWER({column})", "oid", string(name.lower()))
