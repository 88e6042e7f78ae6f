"""`rsqldb topic`."""

from typing import Annotated

import typer

from rsqldb.errors import SqlText
from rsqldb.syntax import statements as s
from rsqldb_cli.arguments import Config, Data, Format, OutputFormat, Topic, existing, pairs, run_statement

app = typer.Typer(help="List, create, change, drop and search topics.", no_args_is_help=True)

Options = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as shards=4 or retention.time=7d.")
]


def _options(given: list[str] | None) -> s.Pairs:
    return tuple((SqlText.of(key), SqlText.of(value)) for key, value in pairs(given, "KEY=VALUE").items())


@app.command("list")
def list_topics(data: Data, format: Format = OutputFormat.TABLE, config: Config = None) -> None:
    """List the topics."""
    run_statement(s.Show("TOPICS"), existing(data), config, format)


@app.command()
def create(topic: Topic, data: Data, options: Options = None, config: Config = None) -> None:
    """Create a topic."""
    run_statement(s.CreateTopic(SqlText.of(topic), False, _options(options)), data, config)


@app.command()
def alter(topic: Topic, data: Data, options: Options = None, config: Config = None) -> None:
    """Change a topic's options. A new storage_type needs strategy=migrate or strategy=drop."""
    if not options:
        raise typer.BadParameter("give at least one", param_hint="KEY=VALUE")
    run_statement(s.AlterTopic(SqlText.of(topic), _options(options)), existing(data), config)


@app.command()
def drop(topic: Topic, data: Data, config: Config = None) -> None:
    """Delete a topic and its messages."""
    run_statement(s.DropTopic(SqlText.of(topic), if_present=False), existing(data), config)


@app.command()
def describe(topic: Topic, data: Data, format: Format = OutputFormat.TABLE, config: Config = None) -> None:
    """Show the offsets and size of each shard."""
    run_statement(s.DescribeTopic(SqlText.of(topic)), existing(data), config, format)


@app.command()
def groups(data: Data, format: Format = OutputFormat.TABLE, config: Config = None) -> None:
    """List the offsets and lag of consumer groups and jobs."""
    run_statement(s.Show("GROUPS"), existing(data), config, format)


@app.command()
def reset(
    topic: Topic,
    data: Data,
    group: Annotated[str, typer.Option(help="The consumer group.")],
    offset: Annotated[str | None, typer.Option(help="A number, earliest or latest.")] = None,
    time: Annotated[str | None, typer.Option(help="A message time.")] = None,
    shard: Annotated[int | None, typer.Option(min=0, help="In this shard alone.")] = None,
    config: Config = None,
) -> None:
    """Move a consumer group to an offset or a time."""
    if (offset is None) == (time is None):
        raise typer.BadParameter("give one of --offset and --time")
    from rsqldb_cli import searching

    searching.reset_group(existing(data), config, topic, group, offset, time, shard)


@app.command()
def find(
    topic: Topic,
    data: Data,
    message_id: Annotated[str | None, typer.Option("--id", help="The message with this ID.")] = None,
    key: Annotated[str | None, typer.Option(help="Those with this key or index key.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Those from this time on.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Those before this time.")] = None,
    format: Format = OutputFormat.TABLE,
    config: Config = None,
) -> None:
    """Look messages up by ID, key or time, and show all of each."""
    if sum(given is not None for given in (message_id, key, since or until)) != 1:
        raise typer.BadParameter("give --id, or --key, or a range with --since and --until")
    from rsqldb_cli import searching

    searching.find(existing(data), config, topic, searching.Wanted(message_id, key, since, until), format)
