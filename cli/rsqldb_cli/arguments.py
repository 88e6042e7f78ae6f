"""The arguments that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rsqldb.syntax.statements import Body
from rsqldb_storage.errors import Error


class OutputFormat(StrEnum):
    TABLE = "table"
    JSONL = "jsonl"
    CSV = "csv"


Topic = Annotated[str, typer.Argument(metavar="TOPIC")]
Data = Annotated[Path, typer.Option("--data", metavar="DIR", help="The data folder.")]
Config = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="The config file. By default, DIR/rsqldb.toml.")
]
Format = Annotated[OutputFormat, typer.Option("--format", help="How to print rows.")]
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="As SET does.")]


def pairs(given: list[str] | None, option: str) -> dict[str, str]:
    for text in given or ():
        if "=" not in text:
            raise typer.BadParameter(f"{text!r} should be a name, an equals sign and a value", param_hint=option)
    return dict(text.split("=", 1) for text in given or ())


def existing(data: Path) -> Path:
    """For a command that has no reason to create a data folder."""
    if not (data / "store").is_dir():
        raise Error(f"{data} is not a data folder")
    return data


def run_statement(body: Body, data: Path, config: Path | None, format: OutputFormat = OutputFormat.TABLE) -> None:
    from rsqldb_cli import running

    raise typer.Exit(running.run_one(body, data, config, format))
