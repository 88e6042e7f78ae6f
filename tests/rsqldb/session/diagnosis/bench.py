"""A kept database whose scripts run as under `rsqldb run`."""

import json

from rsqldb.common.listener import SessionListener
from rsqldb.session import executor
from rsqldb.session.database import Database
from rsqldb.session.diagnosis import diagnose
from rsqldb.session.script import Script
from rsqldb.session.session import Session
from rsqldb_storage.messages import Messages


class Bench(SessionListener):
    def __init__(self, folder):
        self.folder = folder
        self.database = Database(folder)
        self.said = []

    def on_notice(self, text):
        self.said.append(text)

    on_warning = on_notice

    def run(self, sql, mode="catch-up"):
        """The rows of the last result. `said` has what this script said."""
        self.said.clear()
        results, session = [[]], Session(self.database, self, mode)

        def show(feed):
            results.append([row for frame in feed.result() for row in frame.rows()])

        executor.execute(session, Script(sql, follow="none", repeatable=False), show)
        session.close()
        return results[-1]

    def produce(self, topic, *rows, shard=0, **columns):
        self.database.store.create_topic(topic, exist_ok=True)
        values = [row if row is None or isinstance(row, str) else json.dumps(row) for row in rows]
        self.database.store.write(topic, Messages.of(values, **columns), shard=shard)

    def diagnose(self, job="o"):
        return diagnose(self.database, self.database.jobs.records[job])

    def causes(self, job="o"):
        return [finding.cause for finding in self.diagnose(job).findings]

    def only(self, cause, job="o"):
        """The words of the job's one finding."""
        (finding,) = self.diagnose(job).findings
        assert finding.cause == cause
        return f"{finding.problem} {finding.advice}"

    def reopen(self):
        self.close()
        self.database = Database(self.folder)

    def close(self):
        self.database.close()
