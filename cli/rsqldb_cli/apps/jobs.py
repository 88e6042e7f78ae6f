"""`rsqldb jobs`: the statements on jobs, as commands."""

from typing import Annotated

import typer

from rsqldb_cli.apps import run_statement
from rsqldb_cli.options import Config, Format, MaybeData, OutputFormat, Url, where

app = typer.Typer(invoke_without_command=True)

Job = Annotated[str, typer.Argument(metavar="JOB")]


@app.callback()
def jobs(
    context: typer.Context,
    data: MaybeData = None,
    url: Url = None,
    format: Format = OutputFormat.TABLE,
    config: Config = None,
) -> None:
    """List, stop, resume, rewind and remove jobs."""
    if context.invoked_subcommand is None:
        run_statement("SHOW JOBS", where(data, url, config), format)


@app.command()
def stop(
    job: Job,
    data: MaybeData = None,
    url: Url = None,
    drain: Annotated[bool, typer.Option("--drain", help="First read all input and close its windows.")] = False,
    config: Config = None,
) -> None:
    """Stop a job, so that its script skips it until it is resumed."""
    run_statement("STOP JOB '${job}'" + " WITH DRAIN" * drain, where(data, url, config), job=job)


@app.command()
def resume(
    job: Job,
    data: MaybeData = None,
    url: Url = None,
    skip_expired: Annotated[bool, typer.Option("--skip-expired", help="Skip input that has expired.")] = False,
    config: Config = None,
) -> None:
    """Run a job from where it stopped to the end of its input."""
    run_statement("RESUME JOB '${job}'" + " SKIP EXPIRED" * skip_expired, where(data, url, config), job=job)


@app.command()
def rewind(
    job: Job,
    data: MaybeData = None,
    url: Url = None,
    offset: Annotated[int | None, typer.Option(min=0, help="To this offset of every shard.")] = None,
    time: Annotated[str | None, typer.Option(help="To this message time.")] = None,
    confirm: Annotated[
        bool, typer.Option("--confirm", help="Do it. Without this, only say what would happen.")
    ] = False,
    config: Config = None,
) -> None:
    """Rewind a job, by default to the start, so that it processes that input again."""
    if offset is not None and time is not None:
        raise typer.BadParameter("it cannot be used with --time", param_hint="--offset")
    moment = f"OFFSET {offset}" if offset is not None else "EARLIEST" if time is None else "TIMESTAMP '${time}'"
    run_statement(
        "REWIND JOB '${job}' TO " + moment + " CONFIRM" * confirm, where(data, url, config), job=job, time=time
    )


@app.command()
def remove(job: Job, data: MaybeData = None, url: Url = None, config: Config = None) -> None:
    """Delete a job and its state. Its output stays."""
    run_statement("DROP JOB '${job}'", where(data, url, config), job=job)
