"""The statements that only PostgreSQL has: transactions, its SET and SHOW, and cursors."""

from collections.abc import Callable, Sequence

from rsqldb.common import types
from rsqldb.results.stream import frame_of
from rsqldb_server.protocols.postgres.codec.messages import Field
from rsqldb_server.protocols.postgres.dialect.tokens import Token, Tokens, at, keys
from rsqldb_server.protocols.postgres.errors import FEATURE_NOT_SUPPORTED, SYNTAX_ERROR, PostgresError, unsupported
from rsqldb_server.protocols.postgres.session.client import PostgresClient
from rsqldb_server.protocols.postgres.session.portal import Portal, Statement

_SPELLED_OUT = {
    "time zone": "timezone",
    "transaction isolation level": "transaction_isolation",
    "names": "client_encoding",
}
_SPELLED_OUT |= {"session authorization": "session_authorization", "schema": "search_path"}
_UNSUPPORTED = ("prepare", "listen", "notify", "vacuum", "lock", "do", "comment", "move", "reindex")
_UNSUPPORTED_OBJECTS = ("sequence", "extension", "role", "user", "trigger", "type", "domain", "procedure", "rule")


def start(client: PostgresClient, portal: Portal) -> None:
    """Run a portal's statement, until its rows can be read."""
    tokens, portal.has_started = portal.statement.tokens, True
    word, second = at(tokens, 0).key, at(tokens, 1).key
    if word in _UNSUPPORTED or (word in ("create", "drop", "alter") and second in _UNSUPPORTED_OBJECTS):
        raise unsupported((word if word in _UNSUPPORTED else f"{word} {second}").upper(), tokens[0].start)
    if name := _shown(client, tokens):
        portal.fields, portal.tag = [Field(name, types.STRING)], "SHOW"
        portal.frames = iter([frame_of({name: types.STRING}, [[client.parameters.values[name]]])])
    elif word == "fetch":
        _fetch(client, portal)
    elif (command := _COMMANDS.get(word)) and (tag := command(client, portal)):
        portal.tag = tag
    elif tokens:
        client.start(portal)


def describe(client: PostgresClient, statement: Statement) -> Sequence[Field] | None:
    if name := _shown(client, statement.tokens):
        return [Field(name, types.STRING)]
    if at(statement.tokens, 0).key == "fetch":
        return _cursor(client, statement.tokens[-1]).fields
    return client.describe(statement, statement.tokens)


def _setting_name(tokens: Tokens) -> tuple[str, Tokens]:
    for words, name in _SPELLED_OUT.items():
        if keys(tokens, 0, count := words.count(" ") + 1) == words:
            return name, tokens[count:]
    return at(tokens, 0).text.lower(), tokens[1:]


def _shown(client: PostgresClient, tokens: Tokens) -> str | None:
    name, rest = _setting_name(tokens[1:])
    return name if at(tokens, 0).key == "show" and not rest and name in client.parameters.values else None


def _set(client: PostgresClient, portal: Portal) -> str | None:
    """None for one of our own settings."""
    tokens = portal.statement.tokens[1:]
    if keys(tokens, 0, 1) == "transaction" or keys(tokens, 0, 2) == "session characteristics":
        _set_modes(client, tokens, "" if tokens[0].key == "transaction" else "default_")
        return "SET"
    is_local = at(tokens, 0).key == "local"
    name, rest = _setting_name(tokens[is_local or at(tokens, 0).key == "session" :])
    if name not in client.parameters.values:
        return None
    words = rest[at(rest, 0).key in ("=", "to") :]
    value = " ".join(token.text for token in words).replace(" ,", ",")
    if is_local:
        client.local_values.setdefault(name, client.parameters.values[name])
    client.set(name, client.parameters.defaults[name] if keys(words, 0, 2) == "default" else value)
    return "SET"


def _set_modes(client: PostgresClient, tokens: Tokens, prefix: str) -> None:
    """Each statement sees what has been written so far, which is READ COMMITTED."""
    words = keys(tokens, 0, len(tokens))
    for level in ("serializable", "repeatable read"):
        if level in words:
            raise unsupported(f"the isolation level {level.upper()}")
    if "read only" in words or "read write" in words:
        client.set(f"{prefix}transaction_read_only", "on" if "read only" in words else "off")


def _reset(client: PostgresClient, portal: Portal) -> str | None:
    name, _ = _setting_name(portal.statement.tokens[1:])
    if name != "all" and name not in client.parameters.values:
        return None
    for each, value in client.parameters.defaults.items():
        if name in ("all", each) and client.parameters.values[each] != value:
            client.set(each, value)
    if name == "all":
        client.session.settings = client.session.first_settings
    return "RESET"


def _discard(client: PostgresClient, portal: Portal) -> str:
    client.close_portals(also_held=True)
    client.statements.clear()
    client.session.temporary.clear()
    _reset(client, Portal(Statement([Token("word", "reset"), Token("word", "all")])))
    return "DISCARD ALL"


def _begin(client: PostgresClient, portal: Portal) -> str | None:
    tokens = portal.statement.tokens
    if keys(tokens, 1, 1) == "statement":
        return None
    _set_modes(client, tokens, "")
    client.savepoints = client.savepoints or [(None, client.writes)]
    return "BEGIN" if tokens[0].key == "begin" else "START TRANSACTION"


def _commit(client: PostgresClient, portal: Portal) -> str:
    client.savepoints = []
    client.close_portals()
    while client.local_values:
        client.set(*client.local_values.popitem())
    client.set("transaction_read_only", "off")
    return "COMMIT"


def _rollback(client: PostgresClient, portal: Portal) -> str:
    tokens = portal.statement.tokens
    if "to" in (token.key for token in tokens):
        del client.savepoints[_savepoint_index(client, tokens[-1]) + 1 :]
        writes = client.writes - client.savepoints[-1][1]
    else:
        writes = client.writes - client.savepoints[0][1] if client.savepoints else 0
        _commit(client, portal)
    if writes:
        raise PostgresError(
            FEATURE_NOT_SUPPORTED,
            f"a ROLLBACK that undoes writes is not supported: each takes effect at once, and the {writes} here stay",
        )
    return "ROLLBACK"


def _savepoint(client: PostgresClient, portal: Portal) -> str:
    if not client.savepoints:
        raise PostgresError("25P01", "SAVEPOINT needs a transaction")
    client.savepoints.append((_name(portal.statement.tokens[-1]), client.writes))
    return "SAVEPOINT"


def _release(client: PostgresClient, portal: Portal) -> str:
    del client.savepoints[_savepoint_index(client, portal.statement.tokens[-1]) :]
    return "RELEASE"


def _savepoint_index(client: PostgresClient, name: Token) -> int:
    if found := [index for index, (each, _) in enumerate(client.savepoints) if each == _name(name)]:
        return found[-1]
    raise PostgresError("3B001", f"there is no savepoint {name.text}", name.start)


def _deallocate(client: PostgresClient, portal: Portal) -> str:
    name = portal.statement.tokens[-1]
    if name.key == "all":
        client.statements.clear()
    elif not client.statements.pop(_name(name).encode(), None):
        raise PostgresError("26000", f"there is no prepared statement {name.text}", name.start)
    return "DEALLOCATE ALL" if name.key == "all" else "DEALLOCATE"


def _declare(client: PostgresClient, portal: Portal) -> str:
    tokens = portal.statement.tokens
    query = next((index for index, token in enumerate(tokens) if token.key == "for"), len(tokens)) + 1
    options = keys(tokens, 2, query - 3)
    if "cursor" not in options or at(tokens, query).key not in ("select", "with", "values", "("):
        raise PostgresError(SYNTAX_ERROR, "expected DECLARE name CURSOR FOR and a query", tokens[0].start)
    if "scroll" in options.replace("no scroll", ""):
        raise unsupported("a cursor that scrolls", tokens[0].start)
    if not client.savepoints and "with hold" not in options:
        raise PostgresError("25P01", "a cursor needs a transaction, or WITH HOLD")
    statement = Statement(tokens[query:], portal.statement.parameter_types)
    cursor = Portal(statement, portal.values, (int("binary" in options),), "with hold" in options, has_started=True)
    client.start(cursor)
    try:
        client.add(client.portals, _name(tokens[1]).encode(), cursor)
    except PostgresError:
        cursor.close()
        raise
    return "DECLARE CURSOR"


def _fetch(client: PostgresClient, portal: Portal) -> None:
    tokens = portal.statement.tokens
    cursor = _cursor(client, tokens[-1])
    words = [token for token in tokens[1:-1] if token.key not in ("forward", "next", "from", "in")]
    count = at(words, 0).text.lower() or "1"
    if len(words) > 1 or not (count == "all" or (count.isdecimal() and 0 < len(count) < 19)):
        raise unsupported("a FETCH that does not go forward", tokens[0].start)
    portal.fields, portal.tag, portal.cursor = cursor.fields, "FETCH {}", cursor
    portal.format_codes = portal.format_codes or cursor.format_codes
    portal.frames = cursor.read(None if count == "all" else int(count))


def _close(client: PostgresClient, portal: Portal) -> str:
    if (name := portal.statement.tokens[-1]).key == "all":
        client.close_portals(also_held=True)
    else:
        _cursor(client, name).close()
        del client.portals[_name(name).encode()]
    return "CLOSE CURSOR"


def _cursor(client: PostgresClient, name: Token) -> Portal:
    if (cursor := client.portals.get(_name(name).encode())) and cursor.fields is not None:
        return cursor
    raise PostgresError("34000", f"there is no cursor {name.text}", name.start)


def _name(token: Token) -> str:
    return token.key or token.text


_COMMANDS: dict[str, Callable[[PostgresClient, Portal], str | None]] = {
    **dict.fromkeys(("begin", "start"), _begin),
    **dict.fromkeys(("commit", "end"), _commit),
    **dict.fromkeys(("rollback", "abort"), _rollback),
    "savepoint": _savepoint,
    "release": _release,
    "set": _set,
    "reset": _reset,
    "discard": _discard,
    "deallocate": _deallocate,
    "declare": _declare,
    "close": _close,
    "unlisten": lambda client, portal: "UNLISTEN",  # Pools send it when they take a connection back.
}
