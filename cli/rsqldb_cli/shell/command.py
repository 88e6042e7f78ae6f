"""`rsqldb shell`."""

from pathlib import Path
from typing import Annotated

import typer

from rsqldb_cli.options import Config, Format, OutputFormat, Url


def shell(
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The data folder. Without it, nothing is stored.")
    ] = None,
    url: Url = None,
    format: Format = OutputFormat.TABLE,
    config: Config = None,
) -> None:
    """Type SQL at a prompt, or pipe it in. A bare `rsqldb` does the same."""
    if data is not None and url is not None:
        raise typer.BadParameter("it cannot be used with --url", param_hint="--data")
    from rsqldb_cli.shell.loops import run_shell

    raise typer.Exit(run_shell(data, url, config, format))
