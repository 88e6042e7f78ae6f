"""`rsqldb submit`: sends a script, or a folder of them, to a server."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from rsqldb.client.http.address import Address
from rsqldb.client.http.transport import HttpTransport, pairs, script_request
from rsqldb.session.script import GIVES_ROWS, Script
from rsqldb_cli import stores
from rsqldb_cli.options import OutputFormat
from rsqldb_cli.output import terminal
from rsqldb_storage.errors import Error

Reply = Mapping[str, Any]


def read_deployment(path: Path, variables: Mapping[str, str]) -> Script:
    """A file, or the .sql files of a folder and its subfolders, hidden ones aside."""
    if not path.is_dir():
        return stores.read_script(path, variables)
    found = (file for file in path.rglob("*") if file.suffix.lower() == ".sql" and not file.is_dir())
    files = sorted(file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts))
    if not files:  # With --prune, a wrong folder would otherwise remove the whole deployment.
        raise Error(f"{path} has no .sql files")
    parts = {str(file): stores.read_script(file, variables).text for file in files}
    return Script("", str(path), variables, follow="none", parts=parts)


def submit(
    address: Address, script: Script, settings: Mapping[str, str], wait: bool, dry_run: bool, format: OutputFormat
) -> int:
    """Gives the exit status."""
    with closing(HttpTransport(address)) as client:
        if not dry_run and any(isinstance(statement.body, GIVES_ROWS) for statement in script.statements):
            return _submit_with_rows(client, address, script, settings, wait, format)
        sent = script_request(script, {"set": pairs(settings), "wait": wait, "dry_run": dry_run})
        reply = client.request("POST", "/scripts", **sent).json()
        _print(reply, script, dry_run)
        if dry_run or not reply["done"]:
            return int(reply["refused"])
        if wait:
            return _check_jobs(client, [job["name"] for job in reply["jobs"]])
        return int(any(job["status"] in ("failed", "paused") for job in reply["jobs"]))


def _submit_with_rows(
    client: HttpTransport,
    address: Address,
    script: Script,
    settings: Mapping[str, str],
    wait: bool,
    format: OutputFormat,
) -> int:
    """Standard output is for the rows, so its jobs are listed on standard error."""
    from rsqldb_cli.commands import run

    names: list[str] = []

    def tell(name: str, change: str) -> None:
        names.append(name)
        terminal.say(f"job {name} is {change}")

    waiting = {"table.dml-sync": "true"} if wait else {}
    status = run.run_remotely(address, script, {**settings, **waiting}, format, on_job=tell)
    return status or (_check_jobs(client, names) if wait else 0)


def _print(reply: Reply, script: Script, dry_run: bool) -> None:
    for line in (*reply["notes"], *(f"warning: {text}" for text in reply["warnings"])):
        terminal.say(line)
    for relation in reply["relations"]:
        terminal.say(f"{relation['kind']} {relation['name']} is {relation['change']}")
    rows = [[job["name"], job["change"], *(_work(job) if dry_run else ())] for job in reply["jobs"]]
    for each in reply["left_over"]:
        rows.append(
            [
                each["name"],
                "left over",
                f"this {each['kind']} {'would be dropped' if script.prune else 'stays until --prune'}",
            ]
        )
    terminal.write("".join("\t".join(map(terminal.inert, row)) + "\n" for row in rows).encode())
    if not reply["done"]:
        terminal.say("the script is accepted and continues in the server; `rsqldb jobs` shows how far it is")


def _work(job: Reply) -> list[str]:
    def counted(count: int, unit: str) -> str:
        return f"{count:,} {unit.removesuffix('s') if count == 1 else unit}"

    parts = [f"reads {counted(count, unit)}" for unit, count in job["to_read"].items()]
    parts += [f"computes {counted(job['to_rewrite'], 'rows')} of output again"] * bool(job["to_rewrite"])
    return [", ".join(parts)] if parts else []


def _check_jobs(client: HttpTransport, names: list[str]) -> int:
    status = 0
    for job in client.request("GET", "/jobs").json():
        if job["name"] in names and (job["status"] in ("failed", "paused") or job["rejected_all_input"]):
            problem = (
                f"has {job['status']}: {job['error']}"
                if job["error"]
                else "has rejected all its input; EXPLAIN JOB says why"
            )
            terminal.say(f"error: job {job['name']} {problem}")
            status = 1
    return status
