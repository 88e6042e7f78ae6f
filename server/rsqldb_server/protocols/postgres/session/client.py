"""A logged-in client: its session on the database, and the running of our SQL for it."""

import re
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from rsqldb.catalog.system import columns_of
from rsqldb.common import types
from rsqldb.common.errors import SqlError, SqlText
from rsqldb.common.types import SqlType
from rsqldb.connectors.file_access import FileAccess
from rsqldb.session import executor
from rsqldb.session.changes import planning
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.reads.lookups import LookupText
from rsqldb.session.script import Script
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.parser import statements as s
from rsqldb.sql.parser.script import parse_statements
from rsqldb_engine.formats.changes import OP
from rsqldb_server.auth import Rights
from rsqldb_server.clients.sessions import ClientSession
from rsqldb_server.protocols.postgres.codec import messages
from rsqldb_server.protocols.postgres.codec.messages import Field
from rsqldb_server.protocols.postgres.dialect.rendering import Rendered
from rsqldb_server.protocols.postgres.dialect.selects import output_names
from rsqldb_server.protocols.postgres.dialect.tokens import Tokens, at
from rsqldb_server.protocols.postgres.dialect.translation import translate
from rsqldb_server.protocols.postgres.errors import PostgresError, as_postgres_error
from rsqldb_server.protocols.postgres.session.execution import Execution
from rsqldb_server.protocols.postgres.session.portal import Portal, Statement
from rsqldb_server.protocols.postgres.session.settings import RuntimeParameters
from rsqldb_server.scripts import is_reading
from rsqldb_server.service import Service

_ZONE = "table.local-time-zone"
_MAX_NOTICES = 100
_MAX_OPEN = 10_000
_FILE = "<sql>"


class Output(Protocol):
    def write(self, data: bytes) -> None: ...

    def flush(self) -> None: ...


class PostgresClient:
    """One thread uses it at a time, apart from `cancel`."""

    def __init__(
        self, service: Service, rights: Rights, output: Output, given: Mapping[str, str], process_id: int
    ) -> None:
        """`given` are the parameters of its start-up message."""
        self.service, self.output = service, output
        self._rights = rights
        folder = service.settings.files
        files = FileAccess(str(folder.resolve()) if folder else None, confined=True)
        self._client_session = ClientSession(service.database, files, {}, lasting=True)
        self.session = self._client_session.session
        self.statements: dict[bytes, Statement] = {}
        self.portals: dict[bytes, Portal] = {}
        self.writes = 0
        """How many statements so far may have changed something."""
        self.savepoints: list[tuple[str | None, int]] = []
        """The open transaction, with no name, and its savepoints, each with the `writes` before it."""
        self.local_values: dict[str, str] = {}
        """What the parameters that SET LOCAL has changed were before."""
        self._notices: deque[bytes] = deque(maxlen=_MAX_NOTICES)
        self._running: Execution | None = None
        self._has_left = False
        self.parameters = RuntimeParameters(
            given.get("user", ""), process_id, lambda *pair: output.write(messages.parameter_status(*pair))
        )
        options = re.findall(r"(?:-c *|--)([\w.]+)=((?:\\.|\S)*)", given.get("options", ""))
        for name, value in (*given.items(), *((name, value.replace("\\ ", " ")) for name, value in options)):
            if name.lower() in self.parameters.values:
                self.set(name.lower(), value)
        self.parameters.defaults = dict(self.parameters.values)
        self.session.first_settings = self.session.settings

    def set(self, name: str, value: str) -> None:
        if name == "timezone":
            self.session.settings = self.session.settings.changed(_ZONE, _zone(value))
        self.parameters.set(name, value)

    def add(self, named: dict[bytes, Any], name: bytes, item: Statement | Portal) -> None:
        """Keep a statement or a portal. One with no name replaces the last."""
        kind, sqlstate = ("portal", "42P03") if isinstance(item, Portal) else ("prepared statement", "42P05")
        if name and name in named:
            raise PostgresError(sqlstate, f"there is a {kind} {name.decode(errors='replace')} already")
        if len(named) >= _MAX_OPEN:
            raise PostgresError("54000", f"a connection may have at most {_MAX_OPEN:,} of a {kind}")
        if isinstance(old := named.get(name), Portal):
            old.close()
        named[name] = item

    def close_portals(self, *, also_held: bool = False) -> None:
        for name in [name for name, each in self.portals.items() if also_held or not each.outlasts_transaction]:
            self.portals.pop(name).close()

    def lookup_text(self, tokens: Tokens) -> LookupText | None:
        """For a statement that may be a look-up by key."""
        if at(tokens, 0).key != "select" or any(token.key in ("(", "::") for token in tokens):
            return None
        return LookupText.of(Rendered(tokens).text)

    def temporary_columns(self) -> dict[str, Mapping[str, SqlType]]:
        tables = {key: entry.relation for key, entry in self.session.temporary.items()}
        return {key: columns_of(table) for key, table in tables.items() if isinstance(table, Table)}

    def start(self, portal: Portal, tokens: Tokens | None = None) -> None:
        """Run the portal's statement, or these tokens in its place, until its rows can be read."""
        tokens = tokens or portal.statement.tokens
        rendered = translate(tokens, portal.statement.literals(portal.values), self.parameters.values)
        with _located(rendered):
            script = _script(rendered)
            self._admit(writes=not all(map(is_reading, script.statements)))
            portal.execution = execution = Execution()
            with self.running(portal):
                execution.start(self.service, self._client_session, script, self._hear)
        self.writes += not all(is_reading(each) or _is_temporary(each) for each in script.statements)
        if execution.columns is None:
            portal.tag = _tag(tokens, execution.changed_rows)
        else:
            portal.fields, portal.tag, portal.frames = (
                fields_of(execution.columns, tokens),
                "SELECT {}",
                execution.frames(),
            )

    def describe(self, statement: Statement, tokens: Tokens) -> Sequence[Field] | None:
        """The columns that the tokens would give, whatever the statement's parameters are. Nothing is run."""
        if at(tokens, 0).key not in ("select", "with", "values", "(", "show", "describe", "desc", "explain"):
            return None
        rendered = translate(
            tokens, statement.literals([None] * len(statement.parameter_types)), self.parameters.values
        )
        with _located(rendered):
            script = _script(rendered)
            self._admit(writes=False)
            if isinstance(select := script.statements[-1].body, s.Select):
                columns = planning.plan_of(PreparedScript(self.session, script), select).writes[0].columns
                return fields_of({OP: types.STRING, **columns} if select.emit_changes else columns, tokens)
            shapes: list[Mapping[str, SqlType]] = []
            if all(map(is_reading, script.statements)):
                executor.execute(self.session, script, lambda stream: shapes.append(stream.shape.columns))
            return fields_of(shapes[-1], ()) if shapes else None

    @contextmanager
    def running(self, portal: Portal) -> Iterator[None]:
        """While it lasts, a request to cancel and `statement_timeout` end the portal's statement."""
        self._running = execution = portal.execution
        timer = None
        if execution and self._has_left:
            execution.cancel("as its client has left")
        if execution and self.parameters.statement_timeout_s:
            timer = threading.Timer(self.parameters.statement_timeout_s, execution.cancel, ["by statement_timeout"])
            timer.start()
        try:
            yield
        finally:
            self._running = None
            if timer:
                timer.cancel()
            self.send_notices()

    def send_notices(self) -> None:
        while self._notices:
            self.output.write(self._notices.popleft())

    @property
    def can_read_at_once(self) -> bool:
        """Whether a read needs no word with another replica first."""
        replica = self.service.replica
        return replica is None or not replica.role.is_replicated or replica.role.leads

    def cancel(self, *, has_left: bool = False) -> None:
        self._has_left |= has_left
        if execution := self._running:
            execution.cancel("at the client's request")

    def close(self) -> None:
        self.close_portals(also_held=True)
        self.session.close()

    def check_may_write(self) -> None:
        if not self._rights.is_admin:
            raise PostgresError("42501", "this user may only read")
        if self.parameters.is_read_only:
            raise PostgresError("25006", "this transaction is read-only")
        if (replica := self.service.replica) and replica.role.is_replicated:
            if not replica.role.leads:
                raise PostgresError("25006", "this server is a follower, and only its leader takes writes")
            replica.role.check_writable()
            if not replica.has_resumed.wait(replica.role.quorum.timeout_s):
                raise PostgresError("57P03", "the server is still resuming its jobs")

    def _admit(self, *, writes: bool) -> None:
        if writes:
            self.check_may_write()
        elif (replica := self.service.replica) and not self.can_read_at_once:
            if replica.fetcher is None or replica.fetcher.position == 0:
                raise PostgresError("57P03", "this follower has no copy of the database yet")
            if replica.owes_reads:
                replica.catch_up()

    def _hear(self, kind: str, text: str) -> None:
        self._notices.append(messages.notice(text, is_warning=kind == "warning"))


def fields_of(columns: Mapping[str, SqlType], tokens: Tokens) -> list[Field]:
    """A column with no name of its own gets the one that PostgreSQL would give it."""
    fields = [Field(*column) for column in columns.items()]
    names = output_names(tokens) or []
    names = [OP, *names] if OP in columns else names
    if len(names) != len(fields):
        return fields
    is_made_up = (
        re.fullmatch(rf"EXPR\$\d+|{re.escape(name)}\d+", each.name) for each, name in zip(fields, names, strict=True)
    )
    return [Field(name, each.type) if new else each for each, name, new in zip(fields, names, is_made_up, strict=True)]


def _script(rendered: Rendered) -> Script:
    """Its text has no variables: `${...}` in a string is text."""
    statements = parse_statements(SqlText.of(rendered.text, _FILE))
    if len(statements) != 1:
        raise PostgresError("42601", "statements need semicolons between them")
    return Script(rendered.text, _FILE, repeatable=False).with_statements(statements)


@contextmanager
def _located(rendered: Rendered) -> Iterator[None]:
    """Gives errors in our SQL their position in the client's."""
    try:
        yield
    except SqlError as error:
        told = as_postgres_error(error)
        if error.place and error.place.script == rendered.text:
            told.offset = rendered.source_offset(error.place.offset)
        raise told from None


def _is_temporary(statement: s.Statement) -> bool:
    return bool(getattr(getattr(statement.body, "creation", statement.body), "temporary", False))


def _tag(tokens: Tokens, changed_rows: int) -> str:
    words = [token.key.upper() for token in tokens[:6] if token.key not in ("or", "replace", "temporary", "temp")]
    if words[0] in ("UPDATE", "DELETE", "TRUNCATE"):
        return "TRUNCATE TABLE" if words[0] == "TRUNCATE" else f"{words[0]} {changed_rows}"
    if words[0] == "INSERT":
        values = next((index for index, token in enumerate(tokens) if token.key == "values"), len(tokens))
        return f"INSERT 0 {sum(token.key == '(' for token in tokens[values:])}"
    return " ".join(words[: 1 if words[0] in ("SET", "RESET") else 3 if "MATERIALIZED" in words[1:2] else 2]).strip()


def _zone(name: str) -> str:
    """In a POSIX name such as GMT-08:00, the sign is the opposite of an offset's."""
    if posix := re.fullmatch(r"(?:GMT|UTC)([+-])(\d\d?)(?::(\d\d))?", name):
        return f"{'+' if posix[1] == '-' else '-'}{int(posix[2]):02}:{posix[3] or '00'}"
    return "UTC" if name.upper() in ("UTC", "GMT", "LOCAL") else name
