"""`rsqldb topic`."""

from typing import Annotated

import typer

from rsqldb_cli.apps import run_statement
from rsqldb_cli.options import Config, Format, MaybeData, OutputFormat, Topic, Url, pairs, where

app = typer.Typer(help="List, create, change, drop and search topics.", no_args_is_help=True)

Options = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as shards=4 or retention.time=7d.")
]


@app.command("list")
def list_topics(
    data: MaybeData = None, url: Url = None, format: Format = OutputFormat.TABLE, config: Config = None
) -> None:
    """List the topics."""
    run_statement("SHOW TOPICS", where(data, url, config), format)


@app.command()
def create(
    topic: Topic, options: Options = None, data: MaybeData = None, url: Url = None, config: Config = None
) -> None:
    """Create a topic."""
    from rsqldb.catalog.topics import statement_with_options

    sql, texts = statement_with_options("CREATE", topic, pairs(options, "KEY=VALUE"))
    run_statement(sql, where(data, url, config, create=True), **texts)


@app.command()
def alter(
    topic: Topic, options: Options = None, data: MaybeData = None, url: Url = None, config: Config = None
) -> None:
    """Change a topic's options. A new storage_type needs strategy=migrate or strategy=drop."""
    from rsqldb.catalog.topics import statement_with_options

    if not options:
        raise typer.BadParameter("give at least one", param_hint="KEY=VALUE")
    sql, texts = statement_with_options("ALTER", topic, pairs(options, "KEY=VALUE"))
    run_statement(sql, where(data, url, config), **texts)


@app.command()
def drop(topic: Topic, data: MaybeData = None, url: Url = None, config: Config = None) -> None:
    """Delete a topic and its messages."""
    run_statement("DROP TOPIC '${topic}'", where(data, url, config), topic=topic)


@app.command()
def describe(
    topic: Topic, data: MaybeData = None, url: Url = None, format: Format = OutputFormat.TABLE, config: Config = None
) -> None:
    """Show the offsets and size of each shard."""
    run_statement("DESCRIBE TOPIC '${topic}'", where(data, url, config), format, topic=topic)


@app.command()
def groups(data: MaybeData = None, url: Url = None, format: Format = OutputFormat.TABLE, config: Config = None) -> None:
    """List the offsets and lag of consumer groups and jobs."""
    run_statement("SHOW GROUPS", where(data, url, config), format)


@app.command()
def reset(
    topic: Topic,
    group: Annotated[str, typer.Option(help="The consumer group.")],
    data: MaybeData = None,
    url: Url = None,
    offset: Annotated[str | None, typer.Option(help="A number, earliest or latest.")] = None,
    time: Annotated[str | None, typer.Option(help="A message time.")] = None,
    shard: Annotated[int | None, typer.Option(min=0, help="Move it in this shard only.")] = None,
    config: Config = None,
) -> None:
    """Move a consumer group to an offset or a time."""
    if (offset is None) == (time is None):
        raise typer.BadParameter("give one of --offset and --time")
    from rsqldb_cli.commands import search

    search.reset_group(where(data, url, config), topic, group, offset, time, shard)


@app.command()
def find(
    topic: Topic,
    data: MaybeData = None,
    url: Url = None,
    message_id: Annotated[str | None, typer.Option("--id", help="The message with this ID.")] = None,
    key: Annotated[str | None, typer.Option(help="Messages with this key or index key.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Messages from this time on.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Messages before this time.")] = None,
    format: Format = OutputFormat.TABLE,
    config: Config = None,
) -> None:
    """Find messages by ID, key or time, and show their metadata and values."""
    if sum(given is not None for given in (message_id, key, since or until)) != 1:
        raise typer.BadParameter("give --id, or --key, or a range with --since and --until")
    from rsqldb_cli.commands import search

    search.find(where(data, url, config), topic, search.SearchQuery(message_id, key, since, until), format)
