"""`\\peek`: a few messages of a topic or rows of a file, and a CREATE TABLE that fits them."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from rsqldb.catalog.describing import quoted_text, type_text
from rsqldb.client.sql_client import SqlClient
from rsqldb.connectors.inference.messages import infer_messages, sample_topic
from rsqldb.results.stream import ResultStream
from rsqldb.session.script import Script
from rsqldb_cli.shell.words import sql_name
from rsqldb_engine.connectors.files.endings import data_ending
from rsqldb_storage.errors import Error

_SHOWN_MESSAGES = 5


class Peeked(NamedTuple):
    messages: Sequence[str]
    statement: str


def peek(client: SqlClient, name: str) -> Peeked:
    """A name is a file's if it has a slash, a glob or an ending, and no topic has it."""
    if data_ending(name) or re.search(r"[/*?]", name):
        with suppress(Error):  # A path may be no valid name for a topic.
            if client.store.has_topic(name):
                return _peek_topic(client, name)
        return _peek_file(client, name)
    return _peek_topic(client, name)


def _peek_topic(client: SqlClient, topic: str) -> Peeked:
    values = sample_topic(client.store, topic)
    inferred = infer_messages(values, {})
    columns = ",\n".join(f"    {sql_name(name)} {type_text(type_)}" for name, type_ in inferred.columns.items())
    options = ", ".join(
        f"'{key}' = {quoted_text(value)}" for key, value in {"topic": topic, **inferred.options}.items()
    )
    remarks = "".join(f"-- {remark}\n" for remark in inferred.remarks)
    statement = f"{remarks}CREATE TABLE {_table_name(topic)} (\n{columns}\n) WITH ({options});"
    return Peeked([value.decode(errors="replace") for value in values[-_SHOWN_MESSAGES:]], statement)


def _peek_file(client: SqlClient, path: str) -> Peeked:
    """The database reads the file, so that a server's limits hold, and a path means what it will in the statement."""
    table, results = f"peek_{secrets.token_hex(4)}", list[list[Mapping[str, Any]]]()

    def run(sql: str) -> None:
        client.run(Script(sql, "\\peek", repeatable=False), keep)

    def keep(stream: ResultStream) -> None:
        results.append([row for frame in stream.result() for row in frame.to_dicts()])

    try:
        run(f"CREATE TEMPORARY TABLE {table} WITH ('connector' = 'filesystem', 'path' = {quoted_text(path)})")
    except Error as error:
        raise Error(getattr(error, "reason", str(error)).replace(table, path)) from None
    try:
        run(f"SHOW CREATE TABLE {table}; SELECT * FROM {table} LIMIT {_SHOWN_MESSAGES}")
    finally:
        run(f"DROP TEMPORARY TABLE {table}")
    (created,), rows = results
    name = _table_name(PurePosixPath(path).name.partition(".")[0].strip("*") or "files")
    statement = next(iter(created.values())).replace(table, name, 1) + ";"
    return Peeked([json.dumps(row, default=str, ensure_ascii=False) for row in rows], statement)


def _table_name(name: str) -> str:
    return sql_name(re.sub(r"\W", "_", name))
