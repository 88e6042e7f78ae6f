"""Remembers what each named deployment has created, so that a later one can tell what is left over, and prune it."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rsqldb.catalog.catalog import kind_of
from rsqldb.catalog.describing import quoted_text
from rsqldb.common.errors import SqlError
from rsqldb.common.metadata_table import MetadataTable
from rsqldb.common.serde import stored
from rsqldb.session import executor
from rsqldb.session.database import Database
from rsqldb.session.prepared_script import PreparedScript
from rsqldb.session.script import Script
from rsqldb.session.session import Session
from rsqldb.sql.parser import statements as s
from rsqldb.sql.parser.ordering import Name, uses_of
from rsqldb.sql.parser.script import parse_script

PRUNE_FILE = "<prune>"
"""The file name of the DROP statements that pruning adds to a script."""


@stored("Manifest")
@dataclass(frozen=True)
class DeploymentManifest:
    """Its names are of the kinds job, relation and function. Topics hold data, so they are never left over."""

    declared: frozenset[Name] = frozenset()
    """By the deployment's last script."""
    left_over: frozenset[Name] = frozenset()
    """Declared by its earlier scripts only."""


class Manifests:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        store = database.store if database.kept else None
        self._table: MetadataTable[DeploymentManifest] = MetadataTable(store, "sys.deployments", [DeploymentManifest])

    def left_over(self, prepared: PreparedScript) -> list[tuple[str, str]]:
        """The kind and name of each thing that exists, and that only earlier scripts of its deployment declare."""
        if prepared.script.deployment is None:
            return []
        return sorted(map(self._described, self._undeclared(prepared.script, _declared(prepared))))

    def record(self, prepared: PreparedScript) -> None:
        """Called before a script runs, so that a kill orphans nothing, and after it, to forget what was pruned."""
        if (name := prepared.script.deployment) is not None:
            with self._lock:
                declared = _declared(prepared)
                self._table.write(
                    {name: DeploymentManifest(declared, frozenset(self._undeclared(prepared.script, declared)))}
                )

    def pruning(self, session: Session, script: Script) -> Script:
        """If the script prunes, a copy that also drops what is left over.

        That goes first, so that it cannot stand in the way of a change. What a present definition still needs goes
        last. Which of a sink's jobs are left over shows only once the script has been prepared.
        """
        if not script.prune:
            return script
        if script.job_id:
            raise SqlError("a job id names jobs by their statement's place, so it cannot go with pruning")
        records, sinks = self._database.jobs.records, _sinks(script.statements)
        candidates = self._undeclared(script, _definitions(script.statements))
        definitions = {name for name in candidates if name[0] != "job"}
        sinkless = {
            job.name
            for job in (records[name] for kind, name in candidates if kind == "job")
            if job.name.startswith(job.writes[0]) and sinks.isdisjoint(map(str.casefold, job.writes))
        }
        first, _ = self._drops(sinkless, definitions)
        planned = executor.prepare(session, script.with_statements([*first, *script.statements])).planned
        jobs = {name for kind, name in candidates if kind == "job"} - {job.name for job in planned}
        first, last = self._drops(jobs, definitions)
        return script.with_statements([*first, *script.statements, *last])

    def _undeclared(self, script: Script, declared: frozenset[Name]) -> set[Name]:
        """What another deployment declares is not left over."""
        manifests, database = dict(self._table.records), self._database
        own = manifests.pop(script.deployment or "", DeploymentManifest())
        names = (own.declared | own.left_over).difference(declared, *(other.declared for other in manifests.values()))
        existing = {
            "job": {job.name for job in database.jobs.records.values() if not job.view},
            "relation": set(database.catalog.records),
            "function": set(database.functions.created.records),
        }
        return {(kind, name) for kind, name in names if name in existing[kind]}

    def _drops(self, jobs: set[str], definitions: set[Name]) -> tuple[list[s.Statement], list[s.Statement]]:
        """The statements that go before the script, and those that go after it. Dependants are dropped first."""
        needs = {name: set(entry.needs) for name, entry in self._database.catalog.records.items()}
        for job in self._database.jobs.records.values():
            if job.name not in jobs and not job.is_insert_values:
                needs.setdefault(job.name.casefold() if job.view else "", set()).update(job.relations)
        relations = {name for kind, name in definitions if kind == "relation"}
        first = _dependants_first(relations, needs)
        last = _dependants_first(relations - {*first}, {name: needs[name] for name in relations - {*first}})
        functions = sorted(name for name in definitions if name[0] == "function")
        return (
            self._statements([*(("job", name) for name in sorted(jobs)), *(("relation", name) for name in first)]),
            self._statements([*(("relation", name) for name in last), *functions]),
        )

    def _statements(self, names: Iterable[Name]) -> list[s.Statement]:
        lines = (
            f"DROP {kind.upper()} IF EXISTS {quoted_text(name) if kind == 'job' else _identifier(name)};"
            for kind, name in map(self._described, names)
        )
        return parse_script("\n".join(lines), PRUNE_FILE)

    def _described(self, name: Name) -> tuple[str, str]:
        entry = self._database.catalog.records.get(name[1]) if name[0] == "relation" else None
        return (kind_of(entry.relation), entry.relation.name) if entry else name


def _dependants_first(relations: set[str], needs: dict[str, set[str]]) -> list[str]:
    """Those of the relations that can be dropped with only each other, in an order that allows it."""
    ordered: list[str] = []
    while True:
        needed = set[str]().union(*(names - {user} for user, names in needs.items() if user not in ordered))
        if not (free := sorted(relations.difference(needed, ordered))):
            return ordered
        ordered += free


def _declared(prepared: PreparedScript) -> frozenset[Name]:
    """Dependants that the script merely rebuilds are not its own."""
    sinks = _sinks(prepared.statements)
    jobs = (prepared.jobs[job.name] for job in prepared.planned if not job.once and job.name in prepared.jobs)
    own = {("job", job.name) for job in jobs if not sinks.isdisjoint(map(str.casefold, job.writes))}
    return _definitions(prepared.statements) | own


def _definitions(statements: Sequence[s.Statement]) -> frozenset[Name]:
    lasting = (each for each in statements if not (hasattr(each.body, "creation") and each.body.creation.temporary))
    return frozenset(name for each in lasting for name in uses_of(each).defines if name[0] != "topic")


def _sinks(statements: Sequence[s.Statement]) -> set[str]:
    return {name for each in statements for _, name in uses_of(each).writes}


def _identifier(name: str) -> str:
    return f"`{name.replace('`', '``')}`"
