"""The rows of `pg_catalog` and `information_schema` for one state of the catalog."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count

from rsqldb.catalog.catalog import Catalog, CatalogEntry, Relation
from rsqldb.catalog.postgres.types import BY_OID, pg_type_of, type_modifier
from rsqldb.catalog.postgres_tables import TABLES
from rsqldb.common import types
from rsqldb.common.errors import SqlError
from rsqldb.common.redaction import hide_secrets
from rsqldb.common.types import SqlType
from rsqldb.sql import planner
from rsqldb.sql.ir.relations import Table, View

DATABASE = OWNER = "rsqldb"
SCHEMA = "public"
CLASS_OIDS = {"pg_type": 1247, "pg_proc": 1255, "pg_class": 1259, "pg_constraint": 2606, "pg_namespace": 2615}
SETTINGS = {
    "server_version": "15.0",
    "server_version_num": "150000",
    "server_encoding": "UTF8",
    "client_encoding": "UTF8",
    "DateStyle": "ISO, MDY",
    "IntervalStyle": "postgres",
    "integer_datetimes": "on",
    "standard_conforming_strings": "on",
    "search_path": '"$user", public',
    "transaction_isolation": "read committed",
    "default_transaction_isolation": "read committed",
    "default_table_access_method": "heap",
    "max_identifier_length": "63",
    "max_index_keys": "32",
    "bytea_output": "hex",
    "lc_collate": "C",
    "jit": "off",
}
"""What clients ask a PostgreSQL server about itself."""

_SCHEMA_OIDS = {"pg_catalog": 11, SCHEMA: 2200, "information_schema": 13000}
_OWNER_OID, _HEAP_OID, _BTREE_OID, _FIRST_USER_OID = 10, 2, 403, 16384
_DEFAULTS: dict[SqlType | None, object] = {types.BIGINT: 0, types.BOOLEAN: False}


class PostgresCatalog:
    """All tables and views stand in the schema `public`. An oid comes from a name, so it outlasts a restart."""

    def __init__(self, entries: Mapping[str, CatalogEntry], settings: planner.PlanSettings) -> None:
        self.entries = entries
        self.columns: dict[str, Mapping[str, SqlType]] = {}
        """Those of each table and view, by its name in folded letter case."""
        self._rows: defaultdict[str, list[dict[str, object]]] = defaultdict(list)
        self._oids: set[int] = set()
        self._add_constants()
        catalog = Catalog(entries, {})
        for key, entry in sorted(entries.items()):
            self.columns[key] = _columns_of(entry.relation, catalog, settings)
            self._add_relation(entry, self.columns[key])

    def rows(self, table: Table) -> list[tuple[object, ...]]:
        """An oid that is not given is 0, a flag is false, and anything else is NULL."""
        rows = self._rows.get(table.name.partition(".")[2], ())
        return [tuple(row.get(column.name, _DEFAULTS.get(column.type)) for column in table.columns) for row in rows]

    def _add(self, table: str, /, **row: object) -> None:
        assert f"pg_catalog.{table}" in TABLES or f"information_schema.{table}" in TABLES
        self._rows[table].append(row)

    def _new_oid(self, name: str) -> int:
        first = _FIRST_USER_OID + zlib.crc32(name.encode(errors="replace")) % 2**30
        self._oids.add(oid := next(each for each in count(first) if each not in self._oids))
        return oid

    def _add_constants(self) -> None:
        for name, oid in _SCHEMA_OIDS.items():
            self._add("pg_namespace", oid=oid, nspname=name, nspowner=_OWNER_OID)
            self._add("schemata", catalog_name=DATABASE, schema_name=name, schema_owner=OWNER)
        for name, setting in SETTINGS.items():
            self._add("pg_settings", name=name, setting=setting)
        self._add("pg_am", oid=_HEAP_OID, amname="heap", amtype="t")
        self._add("pg_am", oid=_BTREE_OID, amname="btree", amtype="i")
        self._add("pg_roles", oid=_OWNER_OID, rolname=OWNER, rolcanlogin=True)
        locale = {"encoding": 6, "datcollate": "C", "datctype": "C", "datlocprovider": "c"}
        self._add("pg_database", oid=5, datname=DATABASE, datdba=_OWNER_OID, datallowconn=True, **locale)
        for each in BY_OID.values():
            self._add(
                "pg_type",
                oid=each.oid,
                typname=each.name,
                sqlname=each.sql_name,
                typlen=each.size,
                typnamespace=_SCHEMA_OIDS["pg_catalog"],
                typowner=_OWNER_OID,
                typisdefined=True,
                typtype="b",
                typcategory=each.category,
                typdelim=",",
                typtypmod=-1,
                typndims=0,
                typarray=each.array_oid,
                typelem=each.element.oid if each.element else 0,
                typinput="array_in" if each.element else f"{each.name}in",
            )

    def _add_class(self, name: str, kind: str, columns: Mapping[str, SqlType], **more: object) -> int:
        oid = self._new_oid(f"{kind == 'i'} {name}")
        self._add(
            "pg_class",
            oid=oid,
            relname=name,
            relkind=kind,
            relnatts=len(columns),
            relchecks=0,
            relpages=0,
            relnamespace=_SCHEMA_OIDS[SCHEMA],
            relowner=_OWNER_OID,
            relispopulated=True,
            relam={"i": _BTREE_OID, "v": 0}.get(kind, _HEAP_OID),
            relpersistence="p",
            relreplident="d",
            **{"reltuples": -1.0, **more},
        )
        return oid

    def _add_attributes(self, oid: int, columns: Mapping[str, SqlType], required: Sequence[str] = ()) -> None:
        for number, (name, type_) in enumerate(columns.items(), 1):
            pg = pg_type_of(type_)
            self._add(
                "pg_attribute",
                attrelid=oid,
                attname=name,
                attnum=number,
                attnotnull=name in required,
                atttypid=pg.oid,
                attlen=pg.size,
                atttypmod=type_modifier(type_),
                attislocal=True,
                attidentity="",
                attgenerated="",
                attcompression="",
                attstorage="p",
                attinhcount=0,
                attndims=int(bool(pg.element)),
            )

    def _add_relation(self, entry: CatalogEntry, columns: Mapping[str, SqlType]) -> None:
        relation, name = entry.relation, entry.relation.name
        table = relation if isinstance(relation, Table) else Table(name, ())
        kind = "v" if isinstance(relation, View) else "r" if table.view_key is None else "m"
        key = table.primary_key or table.view_key or ()
        has_index = bool(key or entry.indexes)
        oid = self._add_class(name, kind, columns, relhasindex=has_index)
        required = [column.name for column in table.columns if column.not_null or (kind == "r" and column.name in key)]
        self._add_attributes(oid, columns, required)
        of_table = {"table_catalog": DATABASE, "table_schema": SCHEMA, "table_name": name}
        self._add_standard_columns(of_table, columns, required)
        # PostgreSQL leaves materialized views out here, but they are what tools come for.
        table_type, is_insertable = ("VIEW", "NO") if kind == "v" else ("BASE TABLE", "YES" if kind == "r" else "NO")
        self._add("tables", **of_table, table_type=table_type, is_insertable_into=is_insertable)
        query = relation.query if isinstance(relation, View) else entry.query
        definition = hide_secrets(query.text) if query else None
        if kind == "r":
            self._add("pg_tables", schemaname=SCHEMA, tablename=name, tableowner=OWNER, hasindexes=has_index)
        elif kind == "v":
            self._add("pg_views", schemaname=SCHEMA, viewname=name, viewowner=OWNER, definition=definition)
            self._add("views", **of_table, view_definition=definition)
        else:
            facts = {"matviewowner": OWNER, "definition": definition, "hasindexes": has_index, "ispopulated": True}
            self._add("pg_matviews", schemaname=SCHEMA, matviewname=name, **facts)
        for number, comment in enumerate([relation.comment, *(column.comment for column in table.columns)]):
            if comment is not None:
                self._add(
                    "pg_description", objoid=oid, classoid=CLASS_OIDS["pg_class"], objsubid=number, description=comment
                )
        if key:
            self._add_primary_key(of_table, oid, self._add_index(name, oid, f"{name}_pkey", key, columns, True), key)
        for index in entry.indexes:
            self._add_index(name, oid, index.name, index.columns, columns, False)

    def _add_standard_columns(
        self, of_table: Mapping[str, str], columns: Mapping[str, SqlType], required: Sequence[str]
    ) -> None:
        for number, (name, type_) in enumerate(columns.items(), 1):
            pg = pg_type_of(type_)
            digits = {"numeric_precision": type_.precision, "numeric_scale": type_.scale} if type_.precision else {}
            self._add(
                "columns",
                **{**of_table, **digits, "column_name": name, "ordinal_position": number},
                is_nullable="NO" if name in required else "YES",
                is_identity="NO",
                is_generated="NEVER",
                udt_catalog=DATABASE,
                udt_schema="pg_catalog",
                udt_name=pg.name,
                data_type="ARRAY" if pg.element else pg.sql_name,
            )

    def _add_index(
        self,
        table: str,
        table_oid: int,
        name: str,
        key: Sequence[str],
        columns: Mapping[str, SqlType],
        is_primary: bool,
    ) -> int:
        indexed = {column: columns[column] for column in key if column in columns}
        oid = self._add_class(name, "i", indexed)
        self._add_attributes(oid, indexed)
        definition = f"CREATE {'UNIQUE ' * is_primary}INDEX {name} ON {SCHEMA}.{table} USING btree ({', '.join(key)})"
        self._add(
            "pg_index",
            indexrelid=oid,
            indrelid=table_oid,
            indnatts=len(indexed),
            indnkeyatts=len(indexed),
            indisunique=is_primary,
            indisprimary=is_primary,
            indisvalid=True,
            definition=definition,
            indkey=[list(columns).index(column) + 1 for column in indexed],
            indclass=[0] * len(indexed),
            indoption=" ".join("0" * len(indexed)),
        )
        self._add("pg_indexes", schemaname=SCHEMA, tablename=table, indexname=name, indexdef=definition)
        return oid

    def _add_primary_key(self, of_table: Mapping[str, str], table_oid: int, index_oid: int, key: Sequence[str]) -> None:
        name = f"{of_table['table_name']}_pkey"
        self._add(
            "pg_constraint",
            oid=self._new_oid(name),
            conname=name,
            contype="p",
            connamespace=_SCHEMA_OIDS[SCHEMA],
            conrelid=table_oid,
            conindid=index_oid,
            conkey=self._rows["pg_index"][-1]["indkey"],
            convalidated=True,
            definition=f"PRIMARY KEY ({', '.join(key)})",
        )
        named = {**of_table, "constraint_catalog": DATABASE, "constraint_schema": SCHEMA, "constraint_name": name}
        self._add("table_constraints", **named, constraint_type="PRIMARY KEY")
        for number, column in enumerate(key, 1):
            self._add("key_column_usage", **named, column_name=column, ordinal_position=number)


def _columns_of(relation: Relation, catalog: Catalog, settings: planner.PlanSettings) -> Mapping[str, SqlType]:
    """A view that cannot be planned is listed with no columns, so that it hides no other."""
    with suppress(SqlError):
        if isinstance(relation, View):
            shape = planner.shape_of(relation.query, catalog, settings).columns
            return dict(zip(relation.column_names or shape, shape.values(), strict=True))
        if all(column.type for column in relation.columns):
            return {column.name: column.type for column in relation.columns if column.type}
        return planner.column_types(relation, settings)
    return {}
