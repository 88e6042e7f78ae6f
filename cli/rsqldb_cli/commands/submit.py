"""`rsqldb submit`: sends a script to a server."""

from collections.abc import Mapping
from dataclasses import replace

from rsqldb.client.http.address import Address
from rsqldb.client.http.transport import HttpTransport, pairs
from rsqldb.session.script import GIVES_ROWS, Script
from rsqldb_cli.options import OutputFormat
from rsqldb_cli.output import terminal


def submit(
    address: Address,
    script: Script,
    settings: Mapping[str, str],
    job_id: str | None,
    wait: bool,
    dry_run: bool,
    format: OutputFormat,
) -> int:
    """Gives the exit status."""
    if not dry_run and any(isinstance(statement.body, GIVES_ROWS) for statement in script.statements):
        from rsqldb_cli.commands import run

        return run.run_remotely(address, replace(script, job_id=job_id), settings, format, list_jobs=True)
    params = {"file": script.file, "var": pairs(script.variables), "set": pairs(settings), "job_id": job_id or ""}
    client = HttpTransport(address)
    try:
        choices = {"wait": wait, "dry_run": dry_run}
        told = client.request("POST", "/scripts", content=script.text, params=params | choices).json()
    finally:
        client.close()
    for line in (*told["notes"], *(f"warning: {text}" for text in told["warnings"])):
        terminal.say(line)
    terminal.write("".join(f"{job['name']}\t{job['change']}\n" for job in told["jobs"]).encode())
    if not told["done"]:
        terminal.say("the script is accepted and goes on in the server; `rsqldb jobs` shows how far it is")
    return int(not dry_run and told["done"] and any(job["status"] in ("failed", "paused") for job in told["jobs"]))
