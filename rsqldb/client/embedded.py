"""The `SqlClient` for a database in this process."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import polars as pl

from rsqldb.catalog import frames
from rsqldb.catalog.catalog import Catalog
from rsqldb.client import producer
from rsqldb.common.listener import SessionListener
from rsqldb.results.stream import ResultStream
from rsqldb.session.database import Database
from rsqldb.session.executor import execute
from rsqldb.session.reads import lookups
from rsqldb.session.script import PlannedJob, Script
from rsqldb.session.session import Session
from rsqldb.sql.ir.relations import Table
from rsqldb_engine.api.environment import Environment, OpenEnvironment


class EmbeddedClient:
    """Runs scripts in a session of its own. Closing it closes the database."""

    def __init__(
        self, database: Database, listener: SessionListener, settings: Mapping[str, str] | None = None
    ) -> None:
        self.store = database.store
        self.environment = Environment(partial(_opened, database), database.kept, self._catch_up_writers)
        """For the pipelines of the functional API."""
        try:
            self.session = Session(database, listener, "follow", settings)
        except BaseException:
            database.close()
            raise

    def run(self, script: Script, show: Callable[[ResultStream], None]) -> list[PlannedJob]:
        return execute(self.session, script, show).planned

    def look_up(self, sql: str, parameters: Sequence[object]) -> ResultStream | None:
        return lookups.answer(self.session, sql, parameters)

    def destination(self, target: str) -> producer.Destination:
        catalog = Catalog(self.session.database.catalog.records, self.session.temporary)
        return producer.destination(target, catalog, self.store, self.session.settings["table.local-time-zone"])

    def register(self, name: str, frame: pl.DataFrame) -> None:
        frames.register(self.session.temporary, name, frame)

    def close(self) -> None:
        """Jobs first handle what was produced, so that a program that ends at once leaves their output complete."""
        with self.session.database as database:
            self.session.close()
            self.environment.close()
            database.jobs.catch_up_before_closing()

    def _catch_up_writers(self, inputs: Collection[str]) -> None:
        """Each name is that of a topic or of a path."""
        jobs = self.session.database.jobs
        if self.session.is_closed:
            jobs.catch_up_before_closing()
        else:
            files = [Table("", (), options={"connector": "filesystem", "path": name}) for name in inputs]
            jobs.catch_up([*(Table(name, ()) for name in inputs), *files])


@contextmanager
def _opened(database: Database) -> Iterator[OpenEnvironment]:
    yield OpenEnvironment(database.store, database.job_storage() if database.kept else None)
