"""Finding the table whose primary key a topic's messages should have as their key.

Reading the catalog loads Polars, which `rsqldb produce` puts off until it knows that there may be such a table.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rsqldb.common.metadata_table import MetadataTable, latest_values
from rsqldb_storage.protocol import DatabaseStore

if TYPE_CHECKING:
    from rsqldb.catalog.catalog import CatalogEntry
    from rsqldb.sql.ir.relations import Table

CATALOG_TOPIC = "sys.catalog"


def keyed_table(topic: str, entries: Iterable["CatalogEntry"]) -> "Table | None":
    """A table of upserts over the topic. None if there is none, or if several disagree on the key."""
    from rsqldb.sql.ir.relations import Table
    from rsqldb.sql.ir.table_options import is_writable, topic_of

    tables = [entry.relation for entry in entries if isinstance(entry.relation, Table)]
    keyed = [table for table in tables if table.primary_key and not table.changelog and topic_of(table) == topic]
    keyed = list(filter(is_writable, keyed))
    return keyed[0] if len({table.primary_key for table in keyed}) == 1 else None


def stored_keyed_table(topic: str, store: DatabaseStore) -> "Table | None":
    """`keyed_table` among the tables that a store keeps. An entry without a primary key is stored without the field."""
    stored = latest_values(store, CATALOG_TOPIC).values() if store.has_topic(CATALOG_TOPIC) else ()
    if not any(entry and b"primary_key" in entry and topic.encode() in entry for entry in stored):
        return None
    from rsqldb.catalog.catalog import STORED_CLASSES, CatalogEntry

    return keyed_table(topic, MetadataTable[CatalogEntry](store, CATALOG_TOPIC, STORED_CLASSES).records.values())
