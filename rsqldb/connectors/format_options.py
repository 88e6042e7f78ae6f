"""The options with which a table's messages are read and written."""

from collections.abc import Mapping

from rsqldb.sql.ir import broker_options
from rsqldb.sql.ir.relations import Table
from rsqldb_engine.formats import registry


def format_options(table: Table) -> Mapping[str, str]:
    """A format that needs a schema gets one from all the table's columns, whichever of them a query uses."""
    left_out = broker_options.key_columns(table) if broker_options.leaves_out_key(table) else ()
    columns = [each for each in table.columns if not each.metadata and each.name not in left_out]
    dtypes = {each.name: each.type.dtype for each in columns if each.type}
    not_null = {each.name for each in columns if each.not_null} | set(table.primary_key)
    return registry.with_schema(table.options, dtypes, not_null)
