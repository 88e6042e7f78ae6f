"""The statements of a script, as plain data. Every name and value is a SqlText, so that an error can point at it."""

from dataclasses import dataclass

from rsqldb.common.errors import SqlText

Pairs = tuple[tuple[SqlText, SqlText], ...]


@dataclass(frozen=True)
class Select:
    query: SqlText
    emit_changes: bool = False


@dataclass(frozen=True)
class InsertInto:
    table: SqlText
    hint: Pairs
    columns: tuple[SqlText, ...]
    column_types: tuple[SqlText | None, ...]
    """The Java RSQLDB lets an INSERT repeat them."""
    select: Select


@dataclass(frozen=True)
class Inserts:
    """One job: a lone INSERT, or a statement set."""

    inserts: tuple[InsertInto, ...]


@dataclass(frozen=True)
class Explain:
    work: Select | Inserts


@dataclass(frozen=True)
class Column:
    name: SqlText
    type: SqlText | None = None
    computed: SqlText | None = None
    metadata: SqlText | None = None
    virtual: bool = False
    not_null: bool = False
    primary_key: bool = False
    comment: str | None = None
    first: bool = False
    after: SqlText | None = None


@dataclass(frozen=True)
class PrimaryKey:
    columns: tuple[SqlText, ...]


@dataclass(frozen=True)
class WatermarkFor:
    column: SqlText
    expression: SqlText


Element = Column | PrimaryKey | WatermarkFor


@dataclass(frozen=True)
class Like:
    table: SqlText
    rules: Pairs
    """Such as EXCLUDING and OPTIONS."""


@dataclass(frozen=True)
class Creation:
    """What CREATE TABLE, VIEW and FUNCTION have in common."""

    name: SqlText
    replace: bool
    temporary: bool
    if_absent: bool
    comment: str | None


@dataclass(frozen=True)
class CreateTable:
    creation: Creation
    elements: tuple[Element, ...]
    options: Pairs
    like: Like | None
    select: Select | None


@dataclass(frozen=True)
class CreateView:
    creation: Creation
    columns: tuple[SqlText, ...]
    query: SqlText


@dataclass(frozen=True)
class CreateMaterializedView:
    creation: Creation
    columns: tuple[SqlText, ...]
    select: Select


@dataclass(frozen=True)
class DropRelation:
    name: SqlText
    kind: str
    """table, view or materialized view."""
    temporary: bool
    if_present: bool
    cascade: bool = False


@dataclass(frozen=True)
class CreateIndex:
    name: SqlText | None
    table: SqlText
    columns: tuple[SqlText, ...]
    if_absent: bool


@dataclass(frozen=True)
class DropIndex:
    name: SqlText
    if_present: bool


@dataclass(frozen=True)
class RefreshView:
    name: SqlText


@dataclass(frozen=True)
class RenameView:
    name: SqlText
    if_present: bool
    new_name: SqlText


@dataclass(frozen=True)
class ChangeRows:
    verb: str
    """DELETE, UPDATE or TRUNCATE."""
    table: SqlText
    assignments: Pairs = ()
    condition: SqlText | None = None


@dataclass(frozen=True)
class CreateFunction:
    creation: Creation
    path: SqlText
    language: SqlText | None


@dataclass(frozen=True)
class DropFunction:
    name: SqlText
    temporary: bool
    if_present: bool


@dataclass(frozen=True)
class RenameTable:
    name: SqlText


@dataclass(frozen=True)
class RenameColumn:
    old: SqlText
    new: SqlText


@dataclass(frozen=True)
class PutElements:
    elements: tuple[Element, ...]
    modify: bool


@dataclass(frozen=True)
class DropElements:
    columns: tuple[SqlText, ...] = ()
    primary_key: bool = False
    watermark: bool = False


@dataclass(frozen=True)
class ChangeOptions:
    given: Pairs = ()
    removed: tuple[SqlText, ...] = ()


Change = RenameTable | RenameColumn | PutElements | DropElements | ChangeOptions


@dataclass(frozen=True)
class AlterTable:
    name: SqlText
    if_present: bool
    change: Change


@dataclass(frozen=True)
class Set:
    key: SqlText
    value: SqlText


@dataclass(frozen=True)
class Reset:
    key: SqlText | None


@dataclass(frozen=True)
class Namespace:
    """USE, or the creation of a catalog or a database."""

    words: str
    name: SqlText
    options: Pairs = ()


@dataclass(frozen=True)
class Show:
    listing: str
    """TABLES, VIEWS, TOPICS, GROUPS, JOBS, QUERIES, FUNCTIONS or SETTINGS."""
    pattern: str | None = None


@dataclass(frozen=True)
class Describe:
    name: SqlText
    as_sql: bool = False


@dataclass(frozen=True)
class CreateTopic:
    name: SqlText
    if_absent: bool
    options: Pairs


@dataclass(frozen=True)
class AlterTopic:
    name: SqlText
    options: Pairs


@dataclass(frozen=True)
class DropTopic:
    name: SqlText
    if_present: bool


@dataclass(frozen=True)
class DescribeTopic:
    name: SqlText


@dataclass(frozen=True)
class AlterJob:
    name: SqlText
    settings: Pairs


@dataclass(frozen=True)
class CancelQuery:
    id: SqlText


@dataclass(frozen=True)
class StopJob:
    name: SqlText
    drain: bool


@dataclass(frozen=True)
class ResumeJob:
    name: SqlText
    skip_expired: bool


@dataclass(frozen=True)
class DropJob:
    name: SqlText
    if_present: bool


@dataclass(frozen=True)
class ExplainJob:
    name: SqlText


@dataclass(frozen=True)
class DeleteRejects:
    name: SqlText


@dataclass(frozen=True)
class ReplayRejects:
    name: SqlText


@dataclass(frozen=True)
class RewindJob:
    name: SqlText
    offset: SqlText | None
    time: SqlText | None
    """With neither this nor `offset`, to the earliest message."""
    confirmed: bool


Definition = (
    CreateTable
    | CreateView
    | CreateMaterializedView
    | DropRelation
    | AlterTable
    | CreateFunction
    | DropFunction
    | CreateIndex
    | DropIndex
    | RefreshView
    | RenameView
)
TopicCommand = CreateTopic | AlterTopic | DropTopic | DescribeTopic
JobCommand = AlterJob | StopJob | ResumeJob | DropJob | RewindJob | ExplainJob | ReplayRejects | DeleteRejects
Body = (
    Select
    | Inserts
    | ChangeRows
    | Explain
    | Definition
    | TopicCommand
    | JobCommand
    | CancelQuery
    | Set
    | Reset
    | Namespace
    | Show
    | Describe
)


@dataclass(frozen=True)
class Statement:
    text: SqlText
    body: Body
