"""The arguments that several commands share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from rsqldb_storage.errors import Error

_BROKER_VARIABLE = "RSQLDB_BROKER"


class OutputFormat(StrEnum):
    TABLE = "table"
    JSONL = "jsonl"
    CSV = "csv"


Topic = Annotated[str, typer.Argument(metavar="TOPIC")]
Data = Annotated[Path, typer.Option("--data", metavar="DIR", help="The data folder.")]
MaybeData = Annotated[Path | None, typer.Option("--data", metavar="DIR", help="The data folder.")]
Url = Annotated[str | None, typer.Option("--url", metavar="URL", help="A server's URL. Set RSQLDB_TOKEN to log in.")]
Variables = Annotated[list[str] | None, typer.Option("--var", metavar="NAME=VALUE", help="Give ${NAME} this value.")]
Config = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="The config file. By default, DIR/rsqldb.toml.")
]


@contextmanager
def _on_broker(url: str) -> Iterator[None]:
    before = os.environ.get(_BROKER_VARIABLE)
    os.environ[_BROKER_VARIABLE] = url
    try:
        yield
    finally:
        if before is None:
            del os.environ[_BROKER_VARIABLE]
        else:
            os.environ[_BROKER_VARIABLE] = before


def _choose_broker(context: typer.Context, url: str | None) -> None:
    if url is not None:
        context.with_resource(_on_broker(url))


Broker = Annotated[
    str | None,
    typer.Option(
        "--broker",
        metavar="URL",
        callback=_choose_broker,
        help="Keep every topic on a broker, such as kafka://HOST:9092.",
    ),
]
MemoryLimit = Annotated[
    str | None,
    typer.Option("--memory-limit", metavar="SIZE", help="The memory limit, such as 2GiB. Default: half the RAM."),
]
Format = Annotated[OutputFormat, typer.Option("--format", help="How to print rows.")]
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Apply a setting, as SET does.")]


def pairs(given: list[str] | None, option: str) -> dict[str, str]:
    for text in given or ():
        if "=" not in text:
            raise typer.BadParameter(f"{text!r} should be a name, an equals sign and a value", param_hint=option)
    return dict(text.split("=", 1) for text in given or ())


class Target(NamedTuple):
    """The database that a command is for."""

    data: Path | None
    url: str | None
    config: Path | None


def where(data: Path | None, url: str | None, config: Path | None, *, create: bool = False) -> Target:
    """Without `create`, the data folder must exist."""
    if url is None and _has_broker(config):  # The broker has the topics, so no folder need exist.
        return Target(data, None, config)
    if (data is None) == (url is None):
        raise typer.BadParameter("give one of --data and --url")
    if data is not None and not create and not (data / "store").is_dir():
        raise Error(f"{data} is not a data folder")
    return Target(data, url, config)


def _has_broker(config: Path | None) -> bool:
    from rsqldb.common.config import load_config

    return bool(os.environ.get(_BROKER_VARIABLE) or load_config(config, None).storage.broker)
