"""`rsqldb jobs`: the statements on jobs, as commands."""

from pathlib import Path
from typing import Annotated

import typer

from rsqldb.errors import SqlText
from rsqldb.syntax import statements as s
from rsqldb_cli.arguments import Config, Data, Format, OutputFormat, existing, run_statement

app = typer.Typer(invoke_without_command=True)

Job = Annotated[str, typer.Argument(metavar="JOB")]


@app.callback()
def jobs(
    context: typer.Context,
    data: Annotated[Path | None, typer.Option(metavar="DIR", help="The data folder.")] = None,
    format: Format = OutputFormat.TABLE,
    config: Config = None,
) -> None:
    """List, stop, resume, rewind and remove jobs."""
    if context.invoked_subcommand is None:
        if data is None:
            raise typer.BadParameter("it is needed to list jobs", param_hint="--data")
        run_statement(s.Show("JOBS"), existing(data), config, format)


@app.command()
def stop(
    job: Job,
    data: Data,
    drain: Annotated[bool, typer.Option("--drain", help="First read all input and close its windows.")] = False,
    config: Config = None,
) -> None:
    """Stop a job, so that its script skips it until it is resumed."""
    run_statement(s.StopJob(SqlText.of(job), drain), existing(data), config)


@app.command()
def resume(
    job: Job,
    data: Data,
    skip_expired: Annotated[bool, typer.Option("--skip-expired", help="Go on past input that has expired.")] = False,
    config: Config = None,
) -> None:
    """Run a job from where it stopped to the end of its input."""
    run_statement(s.ResumeJob(SqlText.of(job), skip_expired), existing(data), config)


@app.command()
def rewind(
    job: Job,
    data: Data,
    offset: Annotated[int | None, typer.Option(min=0, help="To this offset of every shard.")] = None,
    time: Annotated[str | None, typer.Option(help="To this message time.")] = None,
    confirm: Annotated[
        bool, typer.Option("--confirm", help="Do it. Without this, only say what would happen.")
    ] = False,
    config: Config = None,
) -> None:
    """Set a job back, by default to the start, so that it writes that output again."""
    if offset is not None and time is not None:
        raise typer.BadParameter("it cannot go with --time", param_hint="--offset")
    to_offset, to_time = (None if value is None else SqlText.of(str(value)) for value in (offset, time))
    run_statement(s.RewindJob(SqlText.of(job), to_offset, to_time, confirm), existing(data), config)


@app.command()
def remove(job: Job, data: Data, config: Config = None) -> None:
    """Forget a job and its state. What it wrote stays."""
    run_statement(s.DropJob(SqlText.of(job), if_present=False), existing(data), config)
