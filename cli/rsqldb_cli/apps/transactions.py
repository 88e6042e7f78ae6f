"""`rsqldb transactions`: the half messages that `produce --transaction` has stored."""

from typing import Annotated

import typer

from rsqldb_cli.options import Config, MaybeData, Url, where
from rsqldb_cli.output import terminal

app = typer.Typer(help="List, commit and roll back transactional messages.", no_args_is_help=True)

Id = Annotated[str, typer.Argument(metavar="ID", help="As `produce --transaction` printed it.")]


@app.command("list")
def list_open(data: MaybeData = None, url: Url = None, config: Config = None) -> None:
    """Print each open transaction's ID, topic and number of messages."""
    from rsqldb_cli import stores

    with stores.open_store(where(data, url, config)) as store:
        for half in store.pending.transactions():
            terminal.write(f"{half.transaction_id}\t{half.topic}\t{len(half.messages)}\n".encode())


@app.command()
def commit(transaction: Id, data: MaybeData = None, url: Url = None, config: Config = None) -> None:
    """Append a transaction's messages to their topic."""
    from rsqldb_cli import stores

    with stores.open_store(where(data, url, config)) as store:
        store.pending.commit(transaction)
    terminal.say(f"committed {transaction}")


@app.command()
def rollback(transaction: Id, data: MaybeData = None, url: Url = None, config: Config = None) -> None:
    """Drop a transaction's messages."""
    from rsqldb_cli import stores

    with stores.open_store(where(data, url, config)) as store:
        store.pending.rollback(transaction)
    terminal.say(f"rolled back {transaction}")
