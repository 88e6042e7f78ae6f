"""A line to a database in this process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from rsqldb.catalog.catalog import Catalog
from rsqldb.client import producer
from rsqldb.client.sql_client import PlannedJob, Script
from rsqldb.common.listener import SessionListener
from rsqldb.results.stream import ResultStream
from rsqldb.session.database import Database
from rsqldb.session.executor import prepare
from rsqldb.session.prepared_script import ScriptRequest
from rsqldb.session.session import Session
from rsqldb_engine.api.environment import Environment, OpenEnvironment


class EmbeddedClient:
    """It closes the database when it is closed."""

    def __init__(
        self, database: Database, listener: SessionListener, settings: Mapping[str, str] | None = None
    ) -> None:
        self.store = database.store
        self.workspace = Environment(partial(_opened, database), database.kept, database.jobs.catch_up)
        """For the pipelines of the functional API."""
        try:
            self.session = Session(database, listener, "follow", settings)
        except BaseException:
            database.close()
            raise

    def run(self, script: Script, show: Callable[[ResultStream], None]) -> list[PlannedJob]:
        prepared = prepare(self.session, ScriptRequest(script.statements, show, script.follows, script.repeatable))
        for action in prepared.actions:
            action()
        return prepared.planned

    def destination(self, target: str) -> producer.Destination:
        catalog = Catalog(self.session.database.catalog.records, self.session.temporary)
        return producer.destination(target, catalog, self.store, self.session.settings["table.local-time-zone"])

    def close(self) -> None:
        """Jobs first handle what was produced, so that a program that ends at once leaves their output complete."""
        with self.session.database as database:
            self.session.close()
            self.workspace.close()
            database.jobs.catch_up()


@contextmanager
def _opened(database: Database) -> Iterator[OpenEnvironment]:
    yield OpenEnvironment(database.store, database.job_home() if database.kept else None)
