"""The messages of a logged-in client: simple queries, the extended query protocol, and COPY."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from rsqldb.catalog.postgres.types import BY_NAME, BY_OID, PgType, pg_type_of
from rsqldb.results.row_cache import UnloadedError
from rsqldb.session.reads import lookups
from rsqldb_server.protocols.common.connection import MalformedError
from rsqldb_server.protocols.postgres.codec import messages
from rsqldb_server.protocols.postgres.codec.messages import Field, Reader, decoded, formats_for
from rsqldb_server.protocols.postgres.codec.reading import read_value
from rsqldb_server.protocols.postgres.codec.rows import RowWriter
from rsqldb_server.protocols.postgres.dialect import parameters, tokens
from rsqldb_server.protocols.postgres.dialect.introspection import replaced
from rsqldb_server.protocols.postgres.errors import (
    FEATURE_NOT_SUPPORTED,
    PROTOCOL_VIOLATION,
    QUERY_CANCELED,
    SYNTAX_ERROR,
    PostgresError,
    as_postgres_error,
    unsupported,
)
from rsqldb_server.protocols.postgres.session import commands
from rsqldb_server.protocols.postgres.session.client import PostgresClient
from rsqldb_server.protocols.postgres.session.copying import Copy, CopyIn, copy_out
from rsqldb_server.protocols.postgres.session.portal import Portal, Statement

_SHORT_BYTES = 1024
"""A longer message is not even parsed on the event loop."""
_SELECTED = [messages.command_complete(f"SELECT {count}") for count in (0, 1)]


class _MustWaitError(Exception):
    """The message cannot be handled on the event loop. Nothing has been done about it yet."""


class Backend:
    def __init__(self, client: PostgresClient) -> None:
        self.client = client
        self._write = client.output.write
        self._may_wait = False
        self._skips_to_sync = False
        """After an error in the extended protocol."""
        self._copy: CopyIn | None = None
        self._rest_of_query: list[list[tokens.Token]] | None = None
        """While a simple query is under way, the statements of it that are left."""
        self._handlers: dict[bytes, Callable[[Reader], None]] = {
            b"Q": self._query,
            b"P": self._parse,
            b"B": self._bind,
            b"D": self._describe,
            b"E": self._execute,
            b"C": self._close,
            b"S": self._sync,
            b"H": lambda reader: client.output.flush(),
            b"F": self._call_function,
            **dict.fromkeys((b"d", b"c", b"f"), lambda reader: None),  # The rest of a COPY that has failed.
        }

    def handle(self, frame: bytes, may_wait: bool = True) -> bool:
        """False, with nothing done, if it would have to wait and may not. Raises `MalformedError`."""
        kind, self._may_wait = frame[:1], may_wait
        if (handler := self._handlers.get(kind)) is None:
            raise MalformedError(f"there is no message of the kind {kind!r}")
        try:
            if self._copy:
                self._continue_copy(self._copy, kind, Reader(frame))
            elif len(frame) > _SHORT_BYTES and not may_wait:
                return False
            elif kind == b"S" or not self._skips_to_sync:
                handler(Reader(frame))
        except _MustWaitError:
            return False
        except MalformedError:
            raise
        except Exception as error:
            self._fail(error)
        return True

    def _wait(self) -> None:
        if not self._may_wait:
            raise _MustWaitError

    def _fail(self, error: Exception) -> None:
        self.client.send_notices()
        self._write(messages.error_response(as_postgres_error(error)))
        self._copy = None
        if self._rest_of_query is None:
            self._skips_to_sync = True
            self.client.output.flush()
        else:
            self._ready()

    def _ready(self) -> None:
        self._rest_of_query = None
        self._write(messages.READY_IN_TRANSACTION if self.client.savepoints else messages.READY)
        self.client.output.flush()

    def _sync(self, reader: Reader) -> None:
        client = self.client
        if not client.savepoints:
            if any(portal.is_running and not portal.outlasts_transaction for portal in client.portals.values()):
                self._wait()
            client.close_portals()
        self._skips_to_sync = False
        self._ready()

    def _call_function(self, reader: Reader) -> None:
        self._rest_of_query = []
        raise unsupported("the fast path for calling functions")

    def _query(self, reader: Reader) -> None:
        text = reader.string()
        reader.end()
        self._rest_of_query = []
        statements = tokens.statements(decoded(text))
        if len(statements) == 1:
            portal = Portal(Statement(statements[0], lookup=self.client.lookup_text(statements[0])))
            if self._look_up(portal, with_description=True):
                self._ready()
                return
        self._rest_of_query = None
        self._wait()
        if not statements:
            self._write(messages.EMPTY_QUERY)
        self._rest_of_query = statements[::-1]
        self._continue_query()

    def _continue_query(self) -> None:
        while self._rest_of_query and not self._copy:
            portal = Portal(Statement(self._rest_of_query.pop()))
            try:
                self._start(portal)
                if portal.fields is not None:
                    self._write(messages.row_description(portal.fields, portal.formats))
                self._run(portal, None)
            finally:
                portal.close()
        if self._rest_of_query is not None and not self._copy:
            self._ready()

    def _continue_copy(self, copy: CopyIn, kind: bytes, reader: Reader) -> None:
        if kind == b"d":
            copy.add(reader.data[reader.at :])
        elif kind == b"c":
            self._wait()
            self._copy = None
            self._write(messages.command_complete(f"COPY {copy.finish()}"))
            self._continue_query()
        elif kind == b"f":
            raise PostgresError(QUERY_CANCELED, f"the client gave up the COPY: {decoded(reader.string())}")
        elif kind not in (b"S", b"H"):
            raise PostgresError(PROTOCOL_VIOLATION, f"a message of the kind {kind!r} came during a COPY")

    def _parse(self, reader: Reader) -> None:
        name, text = reader.string(), reader.string()
        oids = [reader.int32() for _ in range(reader.int16())]
        reader.end()
        first, *others = tokens.statements(replaced(decoded(text))) or [[]]
        if others:
            raise PostgresError(SYNTAX_ERROR, "a prepared statement is one statement", others[0][0].start)
        oids += [0] * (parameters.count_parameters(first) - len(oids))
        if len(oids) > 0xFFFF:
            raise PostgresError("54000", "a statement has at most 65,535 parameters")
        types = {number: BY_OID[oid] for number, oid in enumerate(oids) if oid in BY_OID}
        inferred = frozenset(range(len(oids))) - types.keys()
        if inferred:
            database = self.client.service.database
            if not database.has_postgres_catalog:
                self._wait()
            types = (
                parameters.infer_types(first, database.postgres_catalog().columns | self.client.temporary_columns())
                | types
            )
        given = [types.get(number, BY_NAME["text"]) for number in range(len(oids))]
        self.client.add(self.client.statements, name, Statement(first, given, inferred, self.client.lookup_text(first)))
        self._write(messages.PARSE_COMPLETE)

    def _bind(self, reader: Reader) -> None:
        name, statement_name, codes = reader.string(), reader.string(), reader.int16s()
        given = [reader.value() for _ in range(reader.int16())]
        result_codes = tuple(reader.int16s())
        reader.end()
        statement, portals = self._statement(statement_name), self.client.portals
        if name in portals and portals[name].is_running:
            self._wait()
        if len(given) != len(statement.parameter_types):
            raise PostgresError(
                PROTOCOL_VIOLATION, f"{len(given)} values came for {len(statement.parameter_types)} parameters"
            )
        formats = formats_for(codes, len(given))
        values = [_value(statement, number, data, formats[number]) for number, data in enumerate(given)]
        self.client.add(portals, name, Portal(statement, values, result_codes))
        self._write(messages.BIND_COMPLETE)

    def _describe(self, reader: Reader) -> None:
        kind, name = _kind_and_name(reader)
        if kind == b"S":
            self._wait()
            statement = self._statement(name)
            fields = statement.fields = commands.describe(self.client, statement)
            self._write(messages.parameter_description([each.oid for each in statement.parameter_types]))
            self._write(messages.NO_DATA if fields is None else messages.row_description(fields, [False] * len(fields)))
            return
        portal = self._portal(name)
        if not portal.has_started and (lookup := self._lookup_of(portal)):
            self._write(self._lookup_reply(portal, lookup)[0])
            return
        if tokens.at(portal.statement.tokens, 0).key in _GIVE_ROWS:
            self._start(portal)
        self._write(
            messages.NO_DATA if portal.fields is None else messages.row_description(portal.fields, portal.formats)
        )

    def _execute(self, reader: Reader) -> None:
        name, max_rows = reader.string(), reader.int32()
        reader.end()
        portal = self._portal(name)
        if not portal.statement.tokens:
            self._write(messages.EMPTY_QUERY)
        elif portal.has_started or not self._look_up(portal):
            self._start(portal)
            self._run(portal, max_rows if max_rows > 0 else None)

    def _close(self, reader: Reader) -> None:
        kind, name = _kind_and_name(reader)
        if kind == b"S":
            self.client.statements.pop(name, None)
        elif name in self.client.portals:
            self._wait()
            self.client.portals.pop(name).close()
        self._write(messages.CLOSE_COMPLETE)

    def _statement(self, name: bytes) -> Statement:
        if (statement := self.client.statements.get(name)) is None:
            raise PostgresError("26000", f'there is no prepared statement "{decoded(name)}"')
        return statement

    def _portal(self, name: bytes) -> Portal:
        if (portal := self.client.portals.get(name)) is None:
            raise PostgresError("34000", f'there is no portal "{decoded(name)}"')
        return portal

    def _start(self, portal: Portal) -> None:
        self._wait()
        if portal.has_started or portal.statement.tokens[0].key == "copy":
            return
        commands.start(self.client, portal)
        if portal.fields is not None:
            portal.fields = _as_described(portal.fields, portal.statement.fields)

    def _run(self, portal: Portal, max_rows: int | None) -> None:
        client, count = self.client, 0
        if not portal.has_started:
            portal.has_started, portal.tag = True, "COPY {}"
            if (copy := Copy.of(portal.statement.tokens)).is_input:
                self._copy = CopyIn(client, copy)
                return
            count = copy_out(client, copy, portal)
        elif portal.fields is not None:
            writer, source = RowWriter(portal.fields, portal.formats), portal.cursor or portal
            if source.is_endless:
                client.output.flush()
            with client.running(source):
                for frame in portal.read(max_rows):
                    self._write(writer.rows(frame))
                    count += frame.height
                    if source.is_endless:
                        client.send_notices()
                        client.output.flush()
            if max_rows and (count == max_rows or (count and portal.is_endless)):
                self._write(messages.PORTAL_SUSPENDED)
                return
        self._write(messages.command_complete(portal.tag.replace("{}", str(count))))

    def _lookup_of(self, portal: Portal) -> lookups.KeyLookup | None:
        text, client = portal.statement.lookup, self.client
        if text is None or not client.can_read_at_once:
            return None
        if not lookups.is_planned(client.session, text):
            self._wait()
        return lookups.plan(client.session, text)

    def _lookup_reply(self, portal: Portal, lookup: lookups.KeyLookup) -> tuple[bytes, RowWriter]:
        statement, key = portal.statement, (lookup, portal.format_codes)
        if (reply := statement.lookup_replies.get(key)) is None:
            fields = _as_described([Field(*column) for column in lookup.columns.items()], statement.fields)
            formats = formats_for(portal.format_codes, len(fields))
            reply = messages.row_description(fields, formats), RowWriter(fields, formats)
            statement.lookup_replies = {key: reply}
        return reply

    def _look_up(self, portal: Portal, *, with_description: bool = False) -> bool:
        """Answers a look-up by key from a row cache, with no job. False if it is none, or cannot be answered so."""
        text = portal.statement.lookup
        if not (text and (lookup := self._lookup_of(portal))) or (key := lookup.key_of(text, portal.values)) is None:
            return False
        if not lookup.is_current():
            self._wait()
            if not lookup.bring_up_to_date(self.client.session):
                return False
        description, writer = self._lookup_reply(portal, lookup)
        try:
            row = lookup.row(key)
        except UnloadedError:
            return False
        if with_description:
            self._write(description)
        for warning in lookup.warnings:
            self._write(messages.notice(warning, is_warning=True))
        self._write(_SELECTED[0] if row is None else writer.row(row) + _SELECTED[1])
        portal.has_started, portal.tag = True, "SELECT {}"
        return True


_GIVE_ROWS = ("select", "with", "values", "(", "show", "describe", "desc", "explain", "fetch")


def _kind_and_name(reader: Reader) -> tuple[bytes, bytes]:
    kind, name = reader.take(1), reader.string()
    reader.end()
    if kind not in (b"S", b"P"):
        raise MalformedError(f"{kind!r} names neither a statement nor a portal")
    return kind, name


def _value(statement: Statement, number: int, data: bytes | None, is_binary: bool) -> Any:
    """Text that does not fit an inferred type stays text, as the inference may be wrong."""
    pg: PgType = statement.parameter_types[number]
    if data is None:
        return None
    if number in statement.inferred and not is_binary:
        with suppress(PostgresError):
            return read_value(data, pg, False)
        return decoded(data)
    return read_value(data, pg, is_binary)


def _as_described(fields: Sequence[Field], described: Sequence[Field] | None) -> Sequence[Field]:
    """The client decodes rows as it was told to. A parameter's value may narrow a number, but nothing may widen one."""
    if described is None:
        return fields
    for now, before in zip(fields, described, strict=False):
        one, other = pg_type_of(now.type), pg_type_of(before.type)
        is_narrower = (
            now.type.is_integer and before.type.is_numeric and (one.size < other.size or not before.type.is_integer)
        )
        if one != other and not is_narrower and now.type.kind != "NULL":
            break
    else:
        if len(fields) == len(described):
            return described
    raise PostgresError(FEATURE_NOT_SUPPORTED, "cached plan must not change result type")
