"""The Typer apps that declare groups of commands. They import `commands` only when one runs, so that help is quick."""

import typer

from rsqldb_cli.options import OutputFormat, Target


def run_statement(sql: str, place: Target, format: OutputFormat = OutputFormat.TABLE, /, **texts: object) -> None:
    """Runs a command that is one SQL statement. `texts` fill in the statement's variables."""
    from rsqldb_cli.commands import run

    raise typer.Exit(run.run_one(sql, {name: str(text) for name, text in texts.items()}, place, format))
