"""PostgreSQL's functions that our SQL lacks or spells otherwise, each as a template over its arguments."""

import re
from collections.abc import Mapping
from importlib.metadata import version

from rsqldb.catalog.postgres.rows import DATABASE, OWNER, SCHEMA, SETTINGS
from rsqldb.sql.functions.library.postgres import java_pattern
from rsqldb_server.protocols.postgres.dialect.rendering import sql, string, template
from rsqldb_server.protocols.postgres.dialect.tokens import Token, Tokens
from rsqldb_server.protocols.postgres.errors import PostgresError, unsupported


def _look_up(table: str, key: str, value: str, argument: str = "$1") -> str:
    """The names are such that the argument's columns cannot be taken for the table's."""
    rows = f"SELECT {key} AS _key, {value} AS _value FROM `pg_catalog.{table}`"
    return f"(SELECT MIN(_found._value) FROM ({rows}) AS _found WHERE _found._key = ({argument}))"


_NO_TEXT = "CAST(NULL AS STRING)"
_TYPE_NAME = _look_up("pg_type", "oid", "sqlname")
_DIGITS = (
    "'(' || CAST((CAST($2 AS INT) - 4) / 65536 AS STRING) || ',' || CAST(MOD(CAST($2 AS INT) - 4, 65536) AS STRING)"
)
_RELATION = _look_up("pg_class", "oid", "relname")
_DESCRIPTION = _look_up("pg_description", "objoid * 10000 + objsubid", "description", "CAST($1 AS BIGINT) * 10000 + %s")
_VIEW, _MATVIEW = (_look_up(f"pg_{kind}s", f"{kind}name", "definition", _RELATION) for kind in ("view", "matview"))
_PRIVILEGES = [f"has_{kind}_privilege" for kind in ("table", "schema", "database", "column", "any_column")]
_VISIBILITY = [f"pg_{kind}_is_visible" for kind in ("table", "type", "function", "collation")]

_TEMPLATES: dict[str | tuple[str, int], str] = {
    **dict.fromkeys((*_PRIVILEGES, *_VISIBILITY), "TRUE"),
    **dict.fromkeys(("pg_get_expr", "pg_get_serial_sequence", "pg_get_partkeydef", "shobj_description"), _NO_TEXT),
    "current_database": f"'{DATABASE}'",
    "current_schema": f"'{SCHEMA}'",
    "current_schemas": f"ARRAY['pg_catalog', '{SCHEMA}']",
    "pg_get_userbyid": f"'{OWNER}'",
    "pg_advisory_unlock_all": _NO_TEXT,
    "pg_encoding_to_char": "'UTF8'",
    **dict.fromkeys(("pg_table_size", "pg_relation_size", "pg_total_relation_size"), "CAST(NULL AS BIGINT)"),
    ("pg_size_pretty", 1): "(CAST($1 AS STRING) || ' bytes')",
    ("format_type", 2): f"({_TYPE_NAME} || IF($1 = 1700 AND CAST($2 AS INT) >= 4, {_DIGITS} || ')', ''))",
    ("to_regtype", 1): _look_up("pg_type", "typname", "oid"),
    ("to_regclass", 1): _look_up("pg_class", "relname", "relname", f"REGEXP_REPLACE($1, '^{SCHEMA}[.]|\"', '')"),
    **{("pg_get_constraintdef", count): _look_up("pg_constraint", "oid", "definition") for count in (1, 2)},
    **{("pg_get_viewdef", count): f"COALESCE({_VIEW}, {_MATVIEW})" for count in (1, 2)},
    **{("obj_description", count): _DESCRIPTION % "0" for count in (1, 2)},
    ("col_description", 2): _DESCRIPTION % "($2)",
    ("pg_get_indexdef", 1): _look_up("pg_index", "indexrelid", "definition"),
    ("pg_get_indexdef", 3): f"IF(($2) = 0, {_look_up('pg_index', 'indexrelid', 'definition')}, "
    + _look_up("pg_attribute", "attrelid * 10000 + attnum", "attname", "CAST($1 AS BIGINT) * 10000 + ($2)")
    + ")",
    ("quote_ident", 1): """IF(REGEXP($1, '^[a-z_][a-z0-9_]*$'), $1, '"' || REPLACE($1, '"', '""') || '"')""",
    ("parse_ident", 1): """SPLIT(REPLACE($1, '"', ''), '.')""",
    ("array_to_string", 2): "ARRAY_JOIN($1, $2)",
    ("string_to_array", 2): "SPLIT($1, $2)",
    **{(name, 2): "NULLIF(CARDINALITY($1), 0)" for name in ("array_length", "array_upper")},
    ("array_lower", 2): "IF(CARDINALITY($1) > 0, 1, NULL)",
    ("split_part", 3): "COALESCE(SPLIT_INDEX($1, $2, ($3) - 1), LEFT($1, 0))",
    ("strpos", 2): "LOCATE($2, $1)",
    ("random", 0): "RAND()",
    ("gen_random_uuid", 0): "UUID()",
    **{(f"{kind}_timestamp", 0): "NOW()" for kind in ("clock", "statement", "transaction")},
}
_IS_POSTGRES_PATTERN = re.compile("YYYY|HH24|HH12|MI|DD")


def catalog_value(table: str, key: str, value: str, argument: Tokens) -> list[Token]:
    """A subquery for the `value` of that row of a `pg_catalog` table whose `key` is the argument."""
    return template(_look_up(table, key, value), argument)


def translate_call(name: Token, arguments: list[list[Token]], settings: Mapping[str, str]) -> list[Token] | None:
    """None for a call that stays as it is. `settings` are the session's, by their names in lower case."""
    if text := _TEMPLATES.get((name.key, len(arguments))) or _TEMPLATES.get(name.key):
        return template(text, *arguments)
    constants = [each[0].text if [token.kind for token in each] == ["string"] else None for each in arguments]
    match name.key, constants:
        case "version", []:
            return string(f"PostgreSQL {SETTINGS['server_version']} (RSQLDB {version('rsqldb')})")
        case "pg_backend_pid", []:
            return sql(settings["backend_pid"])
        case "current_setting", [str(setting), *missing_ok]:
            if setting.lower() not in settings and not missing_ok:
                raise PostgresError("42704", f"there is no setting {setting}", name.start)
            return string(settings[setting.lower()]) if setting.lower() in settings else sql(_NO_TEXT)
        case "set_config", [str(setting), str(value), _]:
            if setting.lower() not in ("jit", "application_name", "extra_float_digits", "search_path"):
                raise unsupported(f"set_config of {setting}, in place of SET,", name.start)
            return string(value)
        case "to_timestamp" | "to_date", [_, str(pattern)] if _IS_POSTGRES_PATTERN.search(pattern):
            return template("$1($2, $3)", [name], arguments[0], string(java_pattern(pattern)))
        case "to_timestamp", [None] if arguments[0] and _is_number(arguments[0]):
            return template("TO_TIMESTAMP_LTZ(CAST(($1) * 1000 AS BIGINT), 3)", arguments[0])
    return None


def _is_number(value: Tokens) -> bool:
    return value[0].kind == "number" or value[0].key == "floor" or any(token.key in ("*", "/") for token in value)
