"""Rewrites that concern one SELECT as a whole: its tables, and the functions in it that give rows."""

from dataclasses import replace

from rsqldb.catalog.postgres_tables import ALWAYS_EMPTY, TABLES
from rsqldb_server.protocols.postgres.dialect.rendering import Rendered, joined, sql, template
from rsqldb_server.protocols.postgres.dialect.tokens import NOTHING, Token, Tokens, at, keys, split, walk

_AFTER_FROM = ("where", "group", "having", "window", "order", "limit", "offset", "fetch", "emit")
_SET_OPERATORS = ("union", "intersect", "except")
_NOT_AN_ALIAS = frozenset(
    (*_AFTER_FROM, *_SET_OPERATORS, "on", "using", "join", "left", "right", "inner", "full", "cross", "natural", "for")
) | {"end", "null", "true", "false"}
_OPERATOR_WORDS = ("and", "or", "not", "is", "in", "like", "ilike", "between", "distinct", "select", "interval", "from")
_AGGREGATES = ("count", "min", "max", "sum", "avg", "array_agg", "string_agg", "bool_and", "bool_or", "json_agg")
_ROW_FUNCTIONS = ("unnest", "generate_subscripts", "_pg_expandarray", "generate_series")
_ARRAY_FUNCTIONS = ("string_to_array", "current_schemas", "parse_ident")


def rewrite_selects(tokens: Tokens) -> list[Token]:
    """For the tokens of one level of brackets."""
    done: list[Token] = []
    start = 0
    for end, token in enumerate([*tokens, Token("word", _SET_OPERATORS[0])]):
        if token.key in _SET_OPERATORS:
            part = tokens[start:end]
            first = next((index for index, each in enumerate(part) if each.key == "select"), len(part))
            done += [*part[:first], *_rewrite_select(part[first:]), *tokens[end : end + 1]]
            start = end + 1
    return done


def output_names(tokens: Tokens) -> list[str] | None:
    """What PostgreSQL would call a query's columns. None if a `*` leaves that open."""
    first = next((index for index, token in enumerate(tokens) if token.key == "select"), len(tokens))
    items = split(_clauses(tokens[first:])[0], ",")
    return None if not items or any(at(item, len(item) - 1).key == "*" for item in items) else [*map(_name_of, items)]


def _clauses(select: Tokens) -> tuple[Tokens, Tokens, Tokens]:
    """The select list, what follows FROM, and the rest."""
    ends = (*_AFTER_FROM, *_SET_OPERATORS)
    rest = next((index for index, token in enumerate(select) if _starts_clause(select, index, ends)), len(select))
    tables = next((index for index in range(rest) if _starts_clause(select, index, ("from",))), rest)
    return select[1:tables], select[tables + 1 : rest], select[rest:]


def _starts_clause(tokens: Tokens, index: int, words: tuple[str, ...]) -> bool:
    return tokens[index].key in words and at(tokens, index - 1).key not in (".", "as", "distinct", "within", ",")


def _has_alias(item: Tokens) -> bool:
    last, before = at(item, len(item) - 1), at(item, len(item) - 2)
    if len(item) < 2 or not last.is_name or before.key == "as":
        return before.key == "as"
    is_unit = keys(item, max(len(item) - 3, 0), 1) == "interval"
    return not (last.key in _NOT_AN_ALIAS or before.kind == "symbol" or before.key in _OPERATOR_WORDS or is_unit)


def _name_of(item: Tokens) -> str:
    if _has_alias(item):
        return item[-1].text
    value = split(item[at(item, 0).key == "distinct" :] or [NOTHING], "::", "over", "filter")[0]
    last, before = at(value, len(value) - 1), at(value, len(value) - 2)
    if any(token.kind == "symbol" and token.key != "." for token in value):
        return "?column?"
    if last.key == "(" and before.kind == "word":
        return _name_of(split(last.items or [NOTHING], "as")[0]) if before.key == "cast" else before.key
    return "case" if last.key == "end" else last.text if last.is_name and last.key not in _NOT_AN_ALIAS else "?column?"


def _rewrite_select(select: Tokens) -> list[Token]:
    items, tables, rest = _clauses(select)
    if not items:
        return list(select)
    if _is_empty(items, tables):
        return _without_rows(items)
    arrays: list[Tokens] = []
    new_items = [_with_row_functions(item, arrays) for item in split(items, ",")]
    new_tables = _rewrite_tables(tables)
    if arrays:
        unnest = template("UNNEST($1) WITH ORDINALITY AS _rows (_element, _place)", arrays[0])
        new_tables = template("$1 CROSS JOIN $2", new_tables, unnest) if tables else unnest
    if not arrays and new_tables == list(tables):
        return list(select)
    return [select[0], *(joined(new_items) if arrays else items), *template("FROM $1", new_tables), *rest]


def _catalog_table(tokens: Tokens, index: int) -> tuple[str, int] | None:
    """The catalog table that is named here, and the index after its name."""
    is_qualified = at(tokens, index + 1).key == "."
    schema, end = (tokens[index].text, index + 3) if is_qualified else ("pg_catalog", index + 1)
    name = f"{schema}.{at(tokens, end - 1).text}".lower()
    return (name, end) if name in TABLES and tokens[index].is_name else None


def _table_starts(tables: Tokens) -> list[int]:
    return [index for index in range(len(tables)) if not index or tables[index - 1].key in (",", "join")]


def _is_empty(items: Tokens, tables: Tokens) -> bool:
    """Whether it gives no rows, as it needs one from a table that never has any."""
    if any(token.key in ("right", "full") for token in tables) or any(t.key in _AGGREGATES for t in items):
        return False
    if any(at(item, len(item) - 1).key == "*" for item in split(items, ",")):
        return False
    needed = (index for index in _table_starts(tables) if at(tables, index - 2).key not in ("left", "outer"))
    return any((found := _catalog_table(tables, index)) and found[0] in ALWAYS_EMPTY for index in needed)


def _without_rows(items: Tokens) -> list[Token]:
    """Tools ask such tables with functions and columns that we have no other use for."""
    names = [_name_of(item) for item in split(items, ",")]
    columns = [
        sql("NULL") if name in ("?column?", *names[:number]) else [*sql("NULL AS"), Token("name", name)]
        for number, name in enumerate(names)
    ]
    return [*sql("SELECT"), *joined(columns), *sql("FROM (VALUES (1)) AS _none WHERE FALSE")]


def _rewrite_tables(tables: Tokens) -> list[Token]:
    done: list[Token] = []
    copied = 0
    for index in _table_starts(tables):
        token, following = tables[index], at(tables, index + 1)
        if found := _catalog_table(tables, index):
            alias, end = _alias(tables, found[1], found[0].partition(".")[2])
            new = [replace(token, kind="name", text=found[0]), *template("AS $1", alias)]
        elif token.key in ("generate_series", "unnest", *_ARRAY_FUNCTIONS) and following.key == "(":
            alias, end = _alias(tables, index + 2, token.key)
            if token.key == "unnest" and (len(alias) > 1 or at(tables, index + 2).key == "with"):
                continue
            column = alias[1].items if len(alias) > 1 else alias
            rows = "(SELECT $1 AS $3) AS $2" if token.key in _ARRAY_FUNCTIONS else "UNNEST($1) AS $2 ($3)"
            new = template(rows, following.items if token.key == "unnest" else [token, following], alias[:1], column)
        elif token.key == "(" and not any(each.key in ("select", "values") for each in token.items):
            new, end = [replace(token, items=tuple(_rewrite_tables(token.items)))], index + 1
        else:
            continue
        done += [*tables[copied:index], *new]
        copied = end
    return [*done, *tables[copied:]]


def _alias(tables: Tokens, index: int, otherwise: str) -> tuple[Tokens, int]:
    """A table's alias with its list of columns, and the index after them."""
    start = index + (at(tables, index).key == "as")
    if not at(tables, start).is_name or (start == index and tables[start].key in (*_NOT_AN_ALIAS, "with")):
        return [Token("name", otherwise)], index
    end = start + 1 + (at(tables, start + 1).key == "(")
    return tables[start:end], end


def _with_row_functions(item: Tokens, arrays: list[Tokens], is_whole: bool = True) -> list[Token]:
    """Functions that give rows, in a select list, read the UNNEST that is added for the first of their `arrays`."""
    if not any(token.key in _ROW_FUNCTIONS for token in walk(item)):
        return list(item)
    done: list[Token] = []
    for token in item:
        if token.key != "(" or at(token.items, 0).key == "select":
            done.append(token)
        elif (name := at(done, len(done) - 1).key) in _ROW_FUNCTIONS and token.items:
            array = [done[-1], token] if name == "generate_series" else split(token.items, ",")[0]
            arrays.append(array)
            is_first = Rendered(array).text == Rendered(arrays[0]).text
            element = sql("_rows._element") if is_first else template("($1)[_rows._place]", array)
            del done[-3 if keys(done, max(len(done) - 3, 0), 2) == "information_schema ." else -1 :]
            if name == "_pg_expandarray":
                element = template("CAST(ROW($1, _rows._place) AS ROW<x BIGINT, n INT>)", element)
            done += sql("_rows._place") if name == "generate_subscripts" else element
        else:
            done.append(replace(token, items=tuple(_with_row_functions(token.items, arrays, False))))
    return done if _has_alias(item) or not is_whole else [*done, *sql("AS"), Token("name", _name_of(item))]
