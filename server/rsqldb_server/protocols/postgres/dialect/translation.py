"""Translates a statement's tokens. Whatever is not one of PostgreSQL's spellings passes unchanged."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rsqldb.catalog.postgres.rows import DATABASE, SCHEMA
from rsqldb.catalog.postgres.types import BY_NAME
from rsqldb.sql.parser.values import literal_of
from rsqldb_server.protocols.postgres.codec.reading import read_text
from rsqldb_server.protocols.postgres.dialect import casts
from rsqldb_server.protocols.postgres.dialect.functions import translate_call
from rsqldb_server.protocols.postgres.dialect.rendering import Rendered, joined, sql, string, template
from rsqldb_server.protocols.postgres.dialect.selects import rewrite_selects
from rsqldb_server.protocols.postgres.dialect.tokens import Token, Tokens, at, keys, split, walk
from rsqldb_server.protocols.postgres.errors import SYNTAX_ERROR, PostgresError, unsupported

COMPARISONS = ("=", "<>", "!=", "<", "<=", ">", ">=")
ARITHMETIC = ("+", "-", "*", "/", "%", "||")

_MATCHES = {"~": "RLIKE", "~*": "RLIKE '(?i)' ||", "~~": "LIKE", "~~*": "ILIKE"}
_MATCHES |= {f"!{symbol}": f"NOT {words}" for symbol, words in _MATCHES.items()}
_LIKES = ("like", "ilike", "not like", "not ilike")
_JOINERS = ("||", ".", "(", "[")
"""What continues a pattern after an operand."""
_UNSUPPORTED = (
    "->",
    "->>",
    "#>",
    "#>>",
    "@>",
    "<@",
    "&&",
    "^",
    "at time zone",
    "distinct on",
    "on conflict",
    "with recursive",
    "for update",
    "for share",
)
_UNSUPPORTED_STARTS = frozenset(phrase.split()[0] for phrase in _UNSUPPORTED)
_KEYWORDS = frozenset(("select", "from", "where", "and", "or", "not", "on", "when", "then", "else", "case", "in", "by"))
_KEYWORDS |= {"having", "as", "is", "like", "ilike", "between", "distinct", "all", "limit", "offset", "values", "join"}
_USERS = ("current_user", "session_user", "current_role")
_MAX_TOKENS = 100_000
"""Of one translated call. Templates repeat their arguments, so nested calls could grow without bound."""

Parameters = Sequence[Tokens]


def translate(tokens: Tokens, parameters: Parameters, settings: Mapping[str, str]) -> Rendered:
    """`settings` are the session's, by their names in lower case."""
    if keys(tokens, 0, 1) == "create" and "table" in (token.key for token in tokens[1:5]):
        tokens = _with_column_types(tokens)
    return Rendered(_Translator(parameters, settings).level(_without_schemas(tokens)))


def _without_schemas(tokens: Tokens) -> list[Token]:
    """Also drops COLLATE, as text has one order here, and unwraps OPERATOR()."""
    done: list[Token] = []
    index, space = 0, None
    while index < len(tokens):
        token, following = tokens[index], at(tokens, index + 1)
        if token.is_name and token.text.lower() in ("pg_catalog", SCHEMA) and following.key == ".":
            space, index = space or token.space, index + 2
        elif token.key == "collate" and following.is_name:
            index += 4 if at(tokens, index + 2).key == "." else 2
        elif token.key == "operator" and following.key == "(" and following.items:
            done.append(replace(following.items[-1], space=" "))
            index += 2
        else:
            token = replace(token, items=tuple(_without_schemas(token.items))) if token.items else token
            done.append(token if space is None else replace(token, space=space))
            index, space = index + 1, None
    return done


def _with_column_types(tokens: Tokens) -> list[Token]:
    place = next((index for index, token in enumerate(tokens) if token.key in ("(", "as", "with")), 0)
    if tokens[place].key != "(":
        return list(tokens)
    items, done = tokens[place].items, []
    index = 0
    while index < len(items):
        starts_column = at(items, index - 2).key == "," or index == 1
        if starts_column and items[index - 1].key not in ("constraint", "like"):
            index, written, _ = casts.read_type(items, index)
            done += written
        else:
            done.append(items[index])
            index += 1
    return [*tokens[:place], replace(tokens[place], items=tuple(done)), *tokens[place + 1 :]]


class _Translator:
    def __init__(self, parameters: Parameters, settings: Mapping[str, str]) -> None:
        self._parameters = parameters
        self._settings = settings

    def level(self, tokens: Tokens) -> list[Token]:
        """The tokens of one level of brackets, and all within them."""
        tokens = rewrite_selects(tokens)
        done: list[Token] = []
        index = 0
        while index < len(tokens):
            index = self._next(tokens, index, done)
        return done if at(tokens, 0).key == "show" else _with_escapes(done)

    def _next(self, tokens: Tokens, index: int, done: list[Token]) -> int:
        """Translates what starts at the index, and returns the index after it."""
        token, following, before = tokens[index], at(tokens, index + 1), at(tokens, index - 1)
        for phrase in _UNSUPPORTED if token.key in _UNSUPPORTED_STARTS else ():
            if keys(tokens, index, phrase.count(" ") + 1) == phrase:
                raise unsupported(phrase.upper() if token.kind == "word" else f"the operator {phrase}", token.start)
        if token.key == "::":
            to = casts.read_type(tokens, index + 1)
            done += casts.cast(_pop_operand(done, token), to)
            return to.end
        if token.kind == "word" and following.key == "(" and before.key != "." and self._call(token, following, done):
            return index + 2
        if token.key == "interval" and following.kind == "string" and not _is_unit(at(tokens, index + 2)):
            done += casts.cast([following], casts.read_type([token], 0))
            return index + 2
        if token.kind == "group":
            done.append(replace(token, items=tuple(self.level(token.items))))
        elif token.kind == "parameter":
            if not 0 < (number := int(token.text[1:])) <= len(self._parameters):
                raise PostgresError("42P02", f"there is no parameter {token.text}", token.start)
            done += [replace(part, start=token.start) for part in self._parameters[number - 1]]
        elif token.key in _MATCHES:
            done += sql(_MATCHES[token.key])
        elif before.key not in (".", "as") and following.key != "." and (text := self._bare_word(tokens, index)):
            done += string(text)
        elif token.kind == "name" and before.key in COMPARISONS and following.key not in (".", "("):
            done += template("($1)", [token])  # Or our SQL would read an unknown name as a string.
        else:
            done.append(token)
        return index + 1

    def _bare_word(self, tokens: Tokens, index: int) -> str | None:
        """`user` is a common name for a column, so it is the function only in place of a search path's $user."""
        token = tokens[index]
        if token.key in _USERS or (token.key == "user" and "$user" in at(tokens, index - 2).text):
            return self._settings["session_authorization"]
        return {"current_schema": SCHEMA, "current_catalog": DATABASE}.get(token.key)

    def _call(self, name: Token, group: Token, done: list[Token]) -> bool:
        """False if it is no call that needs a translation of its own."""
        is_query = at(group.items, 0).key in ("select", "with", "values")
        if name.key == "cast" and "as" in (token.key for token in group.items):
            place = max(index for index, token in enumerate(group.items) if token.key == "as")
            value, to = self.level(group.items[:place]), casts.read_type(group.items, place + 1)
            done += casts.cast(value, to._replace(tokens=[*to.tokens, *group.items[to.end :]]))
        elif name.key in ("any", "some", "all") and not is_query and at(done, len(done) - 1).key in COMPARISONS:
            done += _quantified(name, self.level(group.items), done)
        elif name.key == "array" and is_query:
            raise unsupported("ARRAY of a subquery", name.start)
        elif name.key in _KEYWORDS:
            return False
        else:
            items = self.level(group.items)
            translated = translate_call(name, split(items, ","), self._settings)
            if translated and sum(1 for _ in walk(translated)) > _MAX_TOKENS:
                raise PostgresError("54001", "this statement is too complex", name.start)
            done += translated or [name, replace(group, items=tuple(items))]
        return True


def _with_escapes(tokens: list[Token]) -> list[Token]:
    """PostgreSQL's LIKE has the backslash as its default escape character, and ours has none."""
    for index in reversed(range(len(tokens))):
        if tokens[index].kind not in ("word", "sql") or tokens[index].text.lower() not in _LIKES:
            continue
        end = index + 2
        while end < len(tokens) and (tokens[end].key in _JOINERS or tokens[end - 1].key in _JOINERS[:2]):
            end += 1
        pattern = tokens[index + 1 : end]
        has_backslash = any("\\" in token.text for token in walk(pattern))
        if has_backslash and at(tokens, end).key != "escape" and "case" not in (token.key for token in pattern):
            tokens[end:end] = template("ESCAPE $1", string("\\"))
    return tokens


def _is_unit(token: Token) -> bool:
    units = ("year", "quarter", "month", "week", "day", "hour", "minute", "second", "millisecond", "microsecond")
    return token.key.removesuffix("s") in units


def _pop_operand(done: list[Token], operator: Token) -> list[Token]:
    """Removes the last operand: a literal, a dotted name, a call or a CASE, with its subscripts."""
    start = len(done) - 1
    while at(done, start).key == "[" or at(done, start - 1).key in (".", "over", "filter"):
        start -= 1 if done[start].key == "[" else 2
    last, before = at(done, start), at(done, start - 1)
    if start < 0 or last.kind == "symbol":
        raise PostgresError(SYNTAX_ERROR, f"expected a value before {operator.text}", operator.start)
    if last.key == "end":
        depth = 1
        while depth and start:
            start -= 1
            depth += {"end": 1, "case": -1}.get(done[start].key, 0)
    elif before.kind == "word" and before.key not in _KEYWORDS and (last.key == "(" or last.kind == "string"):
        start -= 1
    operand, done[start:] = done[start:], []
    return operand


def _quantified(quantifier: Token, array: Tokens, done: list[Token]) -> list[Token]:
    """`x = ANY(array)` and `x <> ALL(array)`."""
    operator = done.pop()
    if (operator.key == "=") == (quantifier.key == "all") or operator.key not in ("=", "<>", "!="):
        raise unsupported(f"{operator.text} {quantifier.key.upper()} of an array", quantifier.start)
    negation = sql("" if operator.key == "=" else "NOT")
    if [token.kind for token in array] == ["string"]:
        items = [sql(literal_of(item)) for item in read_text(array[0].text, BY_NAME["_text"])]
        array = template("ARRAY[$1]", joined(items))
    if keys(array, 0, 3) == "array [" and array[1].items:
        return template("$1 IN ($2)", negation, array[1].items)
    value = _pop_operand(done, operator)
    while at(done, len(done) - 1).key in ARITHMETIC:
        symbol = done.pop()
        value = [*_pop_operand(done, symbol), symbol, *value]
    if keys(array, 0, 3) == "array [":
        return sql("FALSE" if operator.key == "=" else "TRUE")
    unknown = "IF(($1) IS NULL OR ARRAY_CONTAINS($2, NULL), CAST(NULL AS BOOLEAN), FALSE)"
    return template(f"($3 IF(($1) IS NOT NULL AND ARRAY_CONTAINS($2, $1), TRUE, {unknown}))", value, array, negation)
