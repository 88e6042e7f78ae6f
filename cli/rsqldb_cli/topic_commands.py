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
