"""Options that take a value from the environment, as in `'password' = '${env:SHOP_PASSWORD}'`."""

from rsqldb.sql.ir.connector_descriptor import OptionParser
from rsqldb.sql.ir.relations import Table
from rsqldb_storage.brokers.address import FROM_ENVIRONMENT, with_environment


def filled(table: Table, key: str, default: str = "") -> str:
    return with_environment(key, table.options.get(key, default))


def unless_from_environment(parser: OptionParser) -> OptionParser:
    """Such an option can be checked only where it is used."""
    return lambda text: text if FROM_ENVIRONMENT.search(text) else parser(text)
