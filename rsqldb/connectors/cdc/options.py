"""What the options of a `postgres-cdc` or `mysql-cdc` table say. Their names are Flink CDC's."""

import hashlib
import re
from dataclasses import dataclass

from rsqldb.common import option_types as q
from rsqldb.connectors.common.environment import filled
from rsqldb.connectors.databases import address
from rsqldb.connectors.databases.address import DEFAULT_PORTS, DatabaseAddress, Dialect
from rsqldb.connectors.spi import ConnectorContext, Table
from rsqldb.sql.ir.connector_descriptor import connector_name

DIALECTS: dict[str, Dialect] = {"postgres-cdc": "postgresql", "mysql-cdc": "mysql"}
PUBLICATION = ("publication.name", "debezium.publication.name")
HEARTBEAT = ("heartbeat.interval", "heartbeat.interval.ms")
SSL_MODE = ("sslmode", "debezium.database.sslmode", "debezium.database.ssl.mode", "jdbc.properties.sslmode")
SLOT = ("slot.name", "debezium.slot.name")
CHUNK_ROWS = "scan.incremental.snapshot.chunk.size"
STARTUP_MODE = "scan.startup.mode"


def parse_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9_]{1,63}", text):
        raise ValueError("1 to 63 lower-case letters, digits and underscores")
    return text


def parse_port(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 6 and 0 < int(text) < 1 << 16):
        raise ValueError("a port number")
    return int(text)


def first_of(table: Table, keys: tuple[str, ...]) -> str | None:
    """The value of an option that has several names."""
    return next((table.options[key].strip() for key in keys if key in table.options), None)


@dataclass(frozen=True)
class CdcTarget:
    address: DatabaseAddress
    schema: str | None
    name: str


def target_of(table: Table, context: ConnectorContext) -> CdcTarget:
    """Raises `SqlError` if whoever sent the SQL may not reach it."""
    context.require_secrets(table, ["password"], lambda: _address_of(table, "").origin)
    reached = address.allowed(_address_of(table, filled(table, "password")), table, context)
    is_postgres = reached.dialect == "postgresql"
    schema = filled(table, "schema-name") or None if is_postgres else reached.database
    return CdcTarget(reached, schema, filled(table, "table-name"))


def _address_of(table: Table, password: str) -> DatabaseAddress:
    dialect = DIALECTS[connector_name(table)]
    return DatabaseAddress(
        dialect,
        filled(table, "hostname").strip(),
        q.read("port", filled(table, "port", str(DEFAULT_PORTS[dialect])), parse_port),
        filled(table, "database-name"),
        filled(table, "username"),
        password,
        ssl_mode=address.parse_ssl_mode(first_of(table, SSL_MODE) or "prefer"),
        ssl_root_cert=filled(table, "sslrootcert") or None,
    )


def topic_of(table: Table) -> str:
    """Tables that share it share a capture. A slot of PostgreSQL has one database, while MySQL's log has all."""
    name, options, slot = connector_name(table), table.options, first_of(table, SLOT)
    database = "" if slot and name == "mysql-cdc" else options["database-name"]
    port = options.get("port", str(DEFAULT_PORTS[DIALECTS[name]]))
    digest = hashlib.sha256("\0".join([name, options["hostname"].strip().lower(), port.strip(), database]).encode())
    return f"sys.cdc.{slot or 'default'}.{digest.hexdigest()[:12]}"


def key_of(table: Table) -> str:
    """Tells the tables of one capture apart."""
    schema = table.options.get("schema-name", "") if connector_name(table) == "postgres-cdc" else None
    return f"{table.options['database-name'] if schema is None else schema}\0{table.options['table-name']}"
