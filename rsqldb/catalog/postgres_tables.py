"""The columns of the tables of `pg_catalog` and `information_schema`. PostgreSQL's manual says what they mean."""

from rsqldb.common import types
from rsqldb.common.connector_registry import SYSTEM
from rsqldb.sql.ir.relations import Table, TableColumn

_TYPES = {
    "text": types.STRING,
    "int": types.INT,
    "oid": types.BIGINT,
    "bool": types.BOOLEAN,
    "float": types.DOUBLE,
    "ints": types.array_of(types.INT),
    "oids": types.array_of(types.BIGINT),
    "texts": types.array_of(types.STRING),
}


def _table(name: str, **columns_by_type: str) -> Table:
    columns = [TableColumn(column, _TYPES[kind]) for kind, names in columns_by_type.items() for column in names.split()]
    return Table(name, tuple(columns), options={"connector": SYSTEM})


def _pg(name: str, **columns_by_type: str) -> Table:
    return _table(f"pg_catalog.pg_{name}", **columns_by_type)


def _standard(name: str, **columns_by_type: str) -> Table:
    return _table(f"information_schema.{name}", **columns_by_type)


_OF_TABLE = "table_catalog table_schema table_name"
_OF_CONSTRAINT = "constraint_catalog constraint_schema constraint_name"

# The columns named `definition` and `sqlname` are our own. Functions such as `pg_get_indexdef` read them.
_FILLED = (
    _pg("am", oid="oid", text="amname amtype"),
    _pg(
        "attribute",
        oid="attrelid atttypid attcollation",
        text="attname attidentity attgenerated attstorage attcompression",
        int="attnum attlen atttypmod attndims attstattarget attinhcount",
        bool="attnotnull atthasdef attisdropped attislocal",
        texts="attacl attoptions",
    ),
    _pg(
        "class",
        oid="oid relnamespace reltype reloftype relowner relam reltablespace reltoastrelid",
        text="relname relkind relpersistence relreplident relpartbound",
        int="relnatts relchecks relpages",
        float="reltuples",
        bool="relhasindex relhasrules relhastriggers relhassubclass relrowsecurity relforcerowsecurity relispartition "
        "relispopulated",
        texts="relacl reloptions",
    ),
    _pg(
        "constraint",
        oid="oid connamespace conrelid contypid conindid conparentid confrelid",
        text="conname contype confupdtype confdeltype confmatchtype conbin definition",
        bool="condeferrable condeferred convalidated",
        ints="conkey confkey",
    ),
    _pg(
        "database",
        oid="oid datdba dattablespace",
        text="datname datcollate datctype datlocprovider daticulocale",
        int="encoding datconnlimit",
        bool="datistemplate datallowconn",
        texts="datacl",
    ),
    _pg("description", oid="objoid classoid", int="objsubid", text="description"),
    _pg(
        "index",
        oid="indexrelid indrelid",
        int="indnatts indnkeyatts",
        bool="indisunique indnullsnotdistinct indisprimary indisexclusion indisclustered indisvalid indisreplident",
        ints="indkey",
        oids="indclass",
        text="indoption indexprs indpred definition",
    ),
    _pg("indexes", text="schemaname tablename indexname tablespace indexdef"),
    _pg("matviews", text="schemaname matviewname matviewowner tablespace definition", bool="hasindexes ispopulated"),
    _pg("namespace", oid="oid nspowner", text="nspname", texts="nspacl"),
    _pg("roles", oid="oid", text="rolname", bool="rolsuper rolcanlogin"),
    _pg("settings", text="name setting"),
    _pg("tables", text="schemaname tablename tableowner tablespace", bool="hasindexes hasrules hastriggers"),
    _pg(
        "type",
        oid="oid typnamespace typowner typrelid typelem typarray typbasetype typcollation",
        text="typname typtype typcategory typdelim typinput typdefault sqlname",
        int="typlen typtypmod typndims",
        bool="typnotnull typisdefined",
    ),
    _pg("views", text="schemaname viewname viewowner definition"),
    _standard(
        "columns",
        text=f"{_OF_TABLE} column_name column_default is_nullable data_type udt_catalog udt_schema udt_name "
        "is_identity is_generated generation_expression collation_name",
        int="ordinal_position character_maximum_length numeric_precision numeric_scale datetime_precision",
    ),
    _standard("key_column_usage", text=f"{_OF_CONSTRAINT} {_OF_TABLE} column_name", int="ordinal_position"),
    _standard("schemata", text="catalog_name schema_name schema_owner"),
    _standard("table_constraints", text=f"{_OF_CONSTRAINT} {_OF_TABLE} constraint_type"),
    _standard("tables", text=f"{_OF_TABLE} table_type is_insertable_into"),
    _standard("views", text=f"{_OF_TABLE} view_definition"),
)
_EMPTY = (
    _pg("attrdef", oid="oid adrelid", int="adnum", text="adbin"),
    _pg("collation", oid="oid collnamespace", text="collname"),
    _pg("depend", oid="classid objid refclassid refobjid", int="objsubid refobjsubid", text="deptype"),
    _pg("enum", oid="oid enumtypid", float="enumsortorder", text="enumlabel"),
    _pg("extension", oid="oid extnamespace", text="extname extversion"),
    _pg("foreign_table", oid="ftrelid ftserver"),
    _pg("inherits", oid="inhrelid inhparent", int="inhseqno"),
    _pg("opclass", oid="oid", text="opcname", bool="opcdefault"),
    _pg("policy", oid="oid polrelid", text="polname"),
    _pg("proc", oid="oid pronamespace prorettype", text="proname prokind"),
    _pg("publication", oid="oid", text="pubname"),
    _pg("range", oid="rngtypid rngsubtype"),
    _pg("rewrite", oid="oid ev_class", text="rulename"),
    _pg("sequence", oid="seqrelid"),
    _pg("statistic_ext", oid="oid stxrelid", text="stxname"),
    _pg("tablespace", oid="oid", text="spcname"),
    _pg("trigger", oid="oid tgrelid", text="tgname"),
    _standard("referential_constraints", text=f"{_OF_CONSTRAINT} unique_constraint_name"),
    _standard("routines", text="routine_catalog routine_schema routine_name routine_type"),
)

TABLES = {table.name: table for table in (*_FILLED, *_EMPTY)}
ALWAYS_EMPTY = frozenset(table.name for table in _EMPTY)
"""They list kinds of things that RSQLDB does not have."""
