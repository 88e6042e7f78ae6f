"""Where an outside database is, and how to log in to it: from a table's options."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal
from urllib.parse import parse_qsl, unquote, urlsplit

from rsqldb.common import option_types as q
from rsqldb.common.errors import SqlError
from rsqldb.connectors.spi import ConnectorContext, OptionParser, Table

Dialect = Literal["postgresql", "mysql"]

DEFAULT_PORTS: Mapping[Dialect, int] = {"postgresql": 5432, "mysql": 3306}
URL_EXAMPLE = "jdbc:postgresql://host:5432/shop or jdbc:mysql://host:3306/shop"

parse_ssl_mode = q.one_of(
    "disable",
    "prefer",
    "require",
    "verify-ca",
    "verify-full",
    disabled="disable",
    allow="prefer",
    preferred="prefer",
    required="require",
    trust="require",
    verify_identity="verify-full",
    verify_ca="verify-ca",
)
LOGIN_OPTIONS: dict[str, OptionParser] = {
    "username": str,
    "password": str,
    "sslmode": parse_ssl_mode,
    "sslrootcert": str,
}

_SCHEMES: Mapping[str, Dialect] = {
    "postgresql": "postgresql",
    "postgres": "postgresql",
    "mysql": "mysql",
    "mariadb": "mysql",
}
_ONE_HOST = re.compile(r"[\w.-]+|[0-9a-f.]*:[0-9a-f:.]+", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class DatabaseAddress:
    dialect: Dialect
    host: str
    port: int
    database: str
    user: str = ""
    password: str = field(default="", repr=False)
    schema: str | None = None
    """Where a table whose name has no schema is."""
    ssl_mode: str = "prefer"
    ssl_root_cert: str | None = None
    password_only: bool = False
    """The login may not rest on this process's own certificate or Kerberos ticket."""

    def __str__(self) -> str:
        return f"{'PostgreSQL' if self.dialect == 'postgresql' else 'MySQL'} at {self._authority}"

    @property
    def origin(self) -> str:
        """As `allowed_urls` lists it."""
        return f"{self.dialect}://{self._authority}"

    @property
    def _authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_url(text: str) -> DatabaseAddress:
    """A JDBC URL. Of its parameters only the login, the schema and TLS count: the others tune Java's drivers."""
    try:
        url = urlsplit(text.strip().removeprefix("jdbc:"))
        dialect, host, database = _SCHEMES[url.scheme], url.hostname, unquote(url.path[1:])
        port = url.port or DEFAULT_PORTS[dialect]
    except (KeyError, ValueError):
        raise ValueError(f"a URL with one host, such as {URL_EXAMPLE}") from None
    if not host or "," in host or not database:
        raise ValueError(f"a URL with one host and a database, such as {URL_EXAMPLE}")
    given = {key.lower(): value for key, value in parse_qsl(url.query)}
    is_on = {key for key, value in given.items() if value.lower() == "true"}
    implied = "verify-full" if is_on & {"ssl", "verifyservercertificate"} else "prefer"
    implied = "require" if implied == "prefer" and is_on & {"usessl", "requiressl"} else implied
    return DatabaseAddress(
        dialect,
        host,
        port,
        database,
        given.get("user", unquote(url.username or "")),
        given.get("password", unquote(url.password or "")),
        given.get("currentschema"),
        parse_ssl_mode(given.get("sslmode", implied)),
        given.get("sslrootcert"),
    )


def allowed(address: DatabaseAddress, table: Table, context: ConnectorContext) -> DatabaseAddress:
    """SQL that is sent to a server reaches only the allowed hosts, and none of the server's own logins or files."""
    if context.trusted:
        return address
    if not _ONE_HOST.fullmatch(address.host):  # libpq also takes lists and sockets, which a URL would read otherwise.
        raise SqlError(f"the host of {table.name} must be one name or IP address, as its SQL is sent to a server")
    context.require_allowed(address.origin, table)
    if address.ssl_root_cert:
        raise SqlError(f"SQL that is sent to a server may not set 'sslrootcert', as {table.name} does")
    if not (address.user and address.password):  # The driver would look for them in the server's environment.
        raise SqlError(f"{table.name} needs 'username' and 'password', as its SQL is sent to a server")
    return replace(address, password_only=True)
