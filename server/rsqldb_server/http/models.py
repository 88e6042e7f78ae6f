"""The models of the JSON that the routes take and return."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from rsqldb.session.script import JobChange


class Fault(BaseModel):
    kind: Literal["sql", "request", "unauthorized", "forbidden", "not-found", "too-large", "unavailable", "internal"]
    message: str = Field(description="Complete, and meant to be shown in a fixed-width font.")
    reason: str | None = Field(default=None, description="For an error in SQL: the message without its place.")
    file: str | None = None
    line: int | None = None
    column: int | None = None
    source: str | None = Field(default=None, description="That line of the script.")


class Refusal(BaseModel):
    error: Fault


class Column(BaseModel):
    name: str
    type: str


class Rows(BaseModel):
    columns: list[Column]
    rows: list[dict[str, Any]]
    warnings: list[str] = Field(default=[], description="What the result lacks, if anything, such as rejected rows.")


class ScriptJob(BaseModel):
    name: str
    change: JobChange
    status: str | None = Field(description="None for a job that has not begun.")
    error: str | None = None
    to_read: dict[str, int] = Field(default={}, description="In a dry run: the input that it would read, by unit.")
    to_rewrite: int = Field(default=0, description="In a dry run: the rows of its output that it would compute again.")


class ScriptRelation(BaseModel):
    kind: str
    name: str
    change: str = Field(description="new or changed.")


class LeftOver(BaseModel):
    """Something that only earlier scripts of a deployment have."""

    kind: str = Field(description="job, table, view, materialized view or function.")
    name: str


class Submission(BaseModel):
    done: bool = Field(description="False while the script, which is accepted, continues in the server.")
    refused: bool = Field(default=False, description="In a dry run: whether the script would be refused.")
    jobs: list[ScriptJob]
    relations: list[ScriptRelation] = Field(default=[], description="In a dry run: the tables and views to define.")
    left_over: list[LeftOver] = []
    notes: list[str]
    warnings: list[str]
    results: list[Rows]


class Plan(BaseModel):
    plan: str
    warnings: list[str]


class Opened(BaseModel):
    session: str


class User(BaseModel):
    name: str | None
    may_write: bool


class Uploaded(BaseModel):
    table: str
    rows: int
    warnings: list[str]


class Job(BaseModel):
    """Counts cover all of the job's runs, as in EXPLAIN JOB."""

    name: str
    status: str
    error: str | None
    reads: list[str]
    writes: list[str]
    messages_read: int
    rows_written: int
    rejected: int
    rejected_all_input: bool
    lag: int = Field(description="Messages that wait in its topics.")
    watermark_ms: int | None
    state_bytes: int


class Shard(BaseModel):
    shard: str
    backlog: int
    watermark_ms: int | None
    idle: bool


class Source(BaseModel):
    name: str
    unit: str = Field(description="What `done` and `backlog` count: messages, bytes or rows.")
    done: int
    backlog: int
    shards: list[Shard]


class Node(BaseModel):
    id: int
    kind: Literal["source", "operator", "sink"]
    label: str
    inputs: list[int]
    keeps: str | None = Field(default=None, description="An operator's state, in words.")
    rows_in: int = 0
    rows_out: int = 0
    rejected: int = 0
    watermark_ms: int | None = None
    state_rows: int = 0
    state_bytes: int = 0
    counts: dict[str, int] = Field(default_factory=dict, description="Such as `late` and `unmatched`.")


class Worker(BaseModel):
    """What it has done since its job last started or moved."""

    number: int
    place: str = Field(description="Its host and process.")
    shards: list[tuple[str, int]] = Field(description="The topic and the number of each that it reads.")
    key_groups: int
    lag: int
    messages_read: int
    rows_received: int = Field(description="Through shuffles.")
    bytes_sent: int
    state_bytes: int
    processor_s: float


class JobDetail(Job):
    sql: str
    settings: dict[str, str]
    nodes: list[Node] = Field(description="Its topology, each node after those that it reads.")
    sources: list[Source]
    workers: list[Worker] = Field(description="None for a job that runs in the server's own process.")
    skew: float | None = Field(description="How many times an even share of the rows the busiest worker has had.")


class Topic(BaseModel):
    topic: str
    storage_type: str
    shards: int
    messages: int
    bytes: int
    compact: bool
    retention_ms: int | None
    retention_bytes: int | None


class TopicShard(BaseModel):
    shard: int
    first_offset: int
    next_offset: int
    bytes: int


class TopicDetail(Topic):
    offsets: list[TopicShard]


class TopicOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")
    options: dict[str, str | int | bool] = Field(default_factory=dict, description="As in CREATE TOPIC.")


class Written(BaseModel):
    shard: int
    first_offset: int
    next_offset: int


class Produced(BaseModel):
    topic: str
    messages: int
    offsets: list[Written]


class Message(BaseModel):
    id: str
    shard: int
    offset: int
    time_ms: int
    key: str | None
    tag: str | None
    headers: str | None
    value: str | None


class Group(BaseModel):
    group: str
    topic: str
    shard: int
    offset: int
    next_offset: int
    lag: int
    member: str | None


class GroupPlace(BaseModel):
    """Either an offset or a time."""

    model_config = ConfigDict(extra="forbid")
    offset: int | Literal["earliest", "latest"] | None = None
    time: str | None = None
    shard: int | None = Field(default=None, ge=0)


class Reject(BaseModel):
    job: str | None
    reason: str | None
    source: str | None
    shard: str | None
    offset: int | None
    message: str | None
    time_ms: int


class Health(BaseModel):
    status: Literal["ok"] = "ok"
