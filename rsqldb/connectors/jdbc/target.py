"""The outside table that a `jdbc` table names."""

from dataclasses import dataclass, replace

from rsqldb.common.errors import SqlError
from rsqldb.connectors.common.environment import filled
from rsqldb.connectors.databases import address
from rsqldb.connectors.databases.address import DatabaseAddress
from rsqldb.connectors.spi import ConnectorContext, Table


@dataclass(frozen=True)
class JdbcTarget:
    address: DatabaseAddress
    schema: str | None
    name: str


def target_of(table: Table, context: ConnectorContext) -> JdbcTarget:
    """Raises `SqlError` if whoever sent the SQL may not reach it."""
    context.require_secrets(table, ["password"], lambda: _parsed_url(table).origin)
    url = _parsed_url(table)
    reached = replace(
        url,
        user=filled(table, "username") or url.user,
        password=filled(table, "password") or url.password,
        ssl_mode=address.parse_ssl_mode(table.options.get("sslmode", url.ssl_mode)),
        ssl_root_cert=filled(table, "sslrootcert") or url.ssl_root_cert,
    )
    reached = address.allowed(reached, table, context)
    schema, _, name = filled(table, "table-name").rpartition(".")
    return JdbcTarget(reached, schema.strip('"`') or url.schema, name.strip('"`'))


def _parsed_url(table: Table) -> DatabaseAddress:
    try:
        return address.parse_url(filled(table, "url"))
    except ValueError as wanted:  # The URL may hold a password.
        raise SqlError(f"'url' of {table.name} must be {wanted}") from None
