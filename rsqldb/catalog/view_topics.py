"""The topics that hold materialized views, which `rsqldb consume` may read."""

from collections.abc import Mapping

from rsqldb.catalog.catalog import CatalogEntry
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.ir.table_options import topic_of

PREFIX = "sys.view."


def view_topic(name: str, entries: Mapping[str, CatalogEntry]) -> str | None:
    """None if no materialized view has this name."""
    entry = entries.get(name.casefold())
    view = entry.relation if entry else None
    return topic_of(view) if isinstance(view, Table) and view.view_key is not None else None
