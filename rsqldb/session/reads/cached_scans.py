"""Finds the scans of a query that a row cache can serve."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from rsqldb.catalog.catalog import CatalogEntry
from rsqldb.common.settings import Settings
from rsqldb.connectors.common.format_options import full_scan
from rsqldb.results.row_cache import MESSAGES_PER_LOOKUP, RowCache
from rsqldb.session.database import Database
from rsqldb.sql.ir.expressions import Call, Column, Expression
from rsqldb.sql.ir.relations import Table
from rsqldb.sql.plan.graph import nodes_of, shared_nodes
from rsqldb.sql.plan.nodes import ChangelogNormalize, Node, Project, Scan
from rsqldb.sql.planner import Plan
from rsqldb_storage.store import Store

_PLAIN_OPTIONS = {"topic", "connector", "format"}


@dataclass(frozen=True, eq=False)
class CachedScan:
    """A part of a plan that gives a table's present rows, and nothing else."""

    scan: Scan
    top: Node
    names: Mapping[Column, str]
    """The table's name for each column of `top`, apart from `arrival`."""
    arrival: Column | None


Caches = Mapping[CachedScan, RowCache]


def cached_scans(plan: Plan) -> list[CachedScan]:
    if plan.settings.state_ttl_us:
        return []
    nodes, shared = nodes_of(plan.outputs), shared_nodes(plan.outputs)
    tops = (node for node in nodes if isinstance(node, ChangelogNormalize | Scan))
    return [found for top in tops if (found := _cached_scan(top, shared))]


def _cached_scan(top: ChangelogNormalize | Scan, shared: set[Node]) -> CachedScan | None:
    node = top.input if isinstance(top, ChangelogNormalize) else top
    projects = []
    while isinstance(node, Project) and node not in shared:
        projects.append(node)
        node = node.input
    if not isinstance(node, Scan) or node.event_time or node.looked_up or not is_cacheable(node.table):
        return None
    if (node is top) != (node.deleted is None) or (node is not top and node in shared):
        return None
    names = {column: declared.name for column, declared in node.fields}
    for project in reversed(projects):
        if (renamed := through(project, names, node.deleted)) is None:
            return None
        names = renamed
    return CachedScan(node, top, names, top.arrival if isinstance(top, ChangelogNormalize) else None)


def through(project: Project, names: Mapping[Column, str], hidden: Column | None) -> dict[Column, str] | None:
    """The names of a projection's columns, if it only copies. A cache has checked NOT NULL for all its rows."""
    copied = {column: _copied(value) for column, value in project.outputs if column != hidden}
    if not all(source in names for source in copied.values()):
        return None
    return {column: names[source] for column, source in copied.items() if isinstance(source, Column)}


def _copied(value: Expression) -> Expression:
    return value.arguments[0] if isinstance(value, Call) and value.function == "require" else value


def is_cacheable(table: Table) -> bool:
    """Floats and nested values make no keys of a dict, as Python does not compare them as SQL does."""
    keys = [column.type for column in table.columns if column.name in table.primary_key]
    return (
        bool(table.primary_key or table.view_key is not None)
        and not table.changelog
        and table.options.keys() <= _PLAIN_OPTIONS
        and table.options.get("connector", "topic") == "topic"
        and table.options.get("format", "json") == "json"
        and not any(column.metadata for column in table.columns)
        and all(type_ and not (type_.is_float or type_.members) for type_ in keys)
    )


def load(database: Database, plan: Plan, settings: Settings) -> Caches:
    """The caches that the query is to read, each up to date."""
    if not isinstance(database.store, Store):
        return {}
    zone, records = plan.settings.zone, database.catalog.records
    database.row_caches.keep_only(lambda table: _is_present(table, records))
    loaded = {}
    for found in cached_scans(plan):
        if _is_present(table := found.scan.table, records):
            credit = 0 if records[table.name.casefold()].indexes else MESSAGES_PER_LOOKUP if found.scan.keys else None
            source = partial(database.connector_factory(settings).source, replace(full_scan(table), zone=zone))
            if cache := database.row_caches.for_read(table, zone, source, credit):
                loaded[found] = cache
    return loaded


def _is_present(table: Table, records: Mapping[str, CatalogEntry]) -> bool:
    entry = records.get(table.name.casefold())
    return bool(entry and isinstance(entry.relation, Table) and entry.relation.storage == table.storage)


def snapshots(caches: Caches) -> dict[frozenset[str], pl.DataFrame]:
    """For a query that needs a job: the rows of each scan, by the names of its columns."""
    frames = {}
    for found, cache in caches.items():
        scan = found.scan
        names = {column.name: cache.column_name(declared.name) for column, declared in scan.fields}
        with cache.lock:
            if not cache.is_loaded or scan.keys or not names:
                continue
            rows, _ = cache.take(dict.fromkeys(names.values()))
        columns = [rows.get_column(old).alias(new) for new, old in names.items()]
        if scan.deleted:
            columns.append(pl.repeat(False, rows.height, eager=True).alias(scan.deleted.name))
        frames[frozenset(names)] = pl.DataFrame(columns)
    return frames
